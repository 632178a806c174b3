#include "distributed/gemm/scatter/plan.hpp"
#include "gemm/w4a16/cpu.hpp"
#include "gemm/w4a16/plan.hpp"

namespace tileweft {
namespace detail::distributed {
namespace {

constexpr Operation operation = Operation::w4a16_gemm_all_reduce;

/// A call, checked and planned. It is never fused: the 4-bit GEMM writes this rank's term, and the sum follows.
class W4AllReduceCall {
 public:
  W4AllReduceCall(const World& world, const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                  const GemmAllReduceOptions& options, const Launch& launch)
      : queue_(comm::WorldState::of(world).queue(operation, launch)), scatter_([&] {
          Arguments arguments(name_of(operation), queue_.device, "the world");
          problem_ = w4a16::check_w4a16(arguments, x, weight, y, local_options(options));
          arguments.workspace(launch.workspace);
          const Matrix& sum = problem_.y();
          const DType partial = partial_type(sum.dtype, options.f32_partials, options.strategy);
          return ScatterPlan(arguments, comm::WorldState::of(world), queue_,
                             {operation, options.strategy, padded_matrix(partial, sum.batches, sum.rows, sum.columns),
                              problem_.output},
                             workspace_);
        }()) {}

  /// The plan for the whole GPU needs the most workspace, even if this rank has only a part of the GPU.
  [[nodiscard]] std::size_t most_workspace_bytes() const {
    WorkspaceLayout layout = workspace_;
    plan({.device = queue_.device, .processors = processor_count(queue_.device)}, layout);
    return layout.bytes();
  }

  void run(Workspace given) const {
    WorkspaceLayout layout = workspace_;
    const std::optional<w4a16::W4Plan> chosen = plan(queue_, layout);
    const auto alone = [&](const Output& term, std::byte* workspace) {
      if (!queue_.device.is_cuda()) w4a16::w4a16_on_cpu(into(term), queue_.processors);
      if (chosen) w4a16::run_w4a16(queue_, *chosen, into(term), workspace);
    };
    const std::unique_ptr exchange = scatter_.open();
    const Memory workspace = claim_workspace(name_of(operation), layout, given, queue_);
    scatter_.run(*exchange, workspace.get(), {alone});
    exchange->end();
  }

 private:
  [[nodiscard]] w4a16::W4Problem into(const Output& term) const {
    w4a16::W4Problem problem = problem_;
    problem.output = term;
    return problem;
  }

  /// Returns nothing on the CPU, or if the output is empty.
  std::optional<w4a16::W4Plan> plan(const Queue& queue,
                                    WorkspaceLayout& layout) const {  // NOLINT(modernize-use-nodiscard)
    if (!queue.device.is_cuda() || problem_.y().empty()) return std::nullopt;
    return w4a16::plan_w4a16(into(scatter_.term_at()), queue, layout);
  }

  Queue queue_;
  w4a16::W4Problem problem_;
  WorkspaceLayout workspace_;
  ScatterPlan scatter_;
};

}  // namespace
}  // namespace detail::distributed

void w4a16_gemm_all_reduce(World& world, const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                           const GemmAllReduceOptions& options, const Launch& launch) {
  detail::distributed::W4AllReduceCall(world, x, weight, y, options, launch).run(launch.workspace);
}

std::size_t w4a16_gemm_all_reduce_workspace_bytes(const World& world, const ConstTensor& x, const PackedWeight& weight,
                                                  const Tensor& y, const GemmAllReduceOptions& options) {
  return detail::distributed::W4AllReduceCall(world, x, weight, y, options, {}).most_workspace_bytes();
}

}  // namespace tileweft
