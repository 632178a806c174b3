// The GEMMs whose outputs go to other ranks: reduce-scatter, all-reduce and all-scatter.

#include "distributed/gemm/scatter/plan.hpp"
#include "gemm/dense/plan.hpp"
#include "planning/mainloop_setup.hpp"

namespace tileweft {
namespace detail::distributed {
namespace {

struct Checked {
  dense::GemmProblem gemm;
  ScatterProblem scatter;
};

constexpr Operation operation_of(const GemmReduceScatterOptions& /*options*/) { return Operation::gemm_reduce_scatter; }
constexpr Operation operation_of(const GemmAllReduceOptions& /*options*/) { return Operation::gemm_all_reduce; }
constexpr Operation operation_of(const GemmAllScatterOptions& /*options*/) { return Operation::gemm_all_scatter; }

template <class Options>
Checked as_sum(const Arguments& arguments, const comm::WorldState& world, const dense::GemmProblem& problem,
               const Options& options) {
  dense::require_exact_sums(arguments, problem.a, world.size);
  const DType partial = partial_type(problem.d().dtype, options.f32_partials, options.strategy);
  return {problem,
          {operation_of(options), options.strategy,
           padded_matrix(partial, problem.d().batches, problem.a.rows, problem.b.rows), problem.output}};
}

/// The problem is transposed if necessary, so that the product is split by rows.
Checked check(Arguments& arguments, const comm::WorldState& world, const ConstTensor& a, const ConstTensor& b,
              const Tensor& d, const GemmReduceScatterOptions& options) {
  const dense::GemmProblem problem = check_and_transpose(arguments, a, b, d, local_options(options), options.scatter);
  const bool is_transposed = options.scatter == Operand::b;
  if (const std::int64_t own = shard_range(problem.a.rows, world.rank, world.size).size(); problem.d().rows != own) {
    arguments.reject("d has {} {}, but rank {}'s shard of {}'s {} rows is {}", problem.d().rows,
                     is_transposed ? "columns" : "rows", world.rank, is_transposed ? "b" : "a", problem.a.rows, own);
  }
  Checked checked = as_sum(arguments, world, problem, options);
  checked.scatter.is_transposed = is_transposed;
  return checked;
}

Checked check(Arguments& arguments, const comm::WorldState& world, const ConstTensor& a, const ConstTensor& b,
              const Tensor& d, const GemmAllReduceOptions& options) {
  const dense::GemmProblem problem = dense::check_operands(arguments, a, b, d, local_options(options));
  dense::require_rows_match(arguments, problem);
  dense::require_columns_match(arguments, problem);
  return as_sum(arguments, world, problem, options);
}

Checked check(Arguments& arguments, const comm::WorldState& world, const ConstTensor& a, const ConstTensor& b,
              const Tensor& d, const GemmAllScatterOptions& options) {
  const dense::GemmProblem problem = dense::check_operands(arguments, a, b, d, local_options(options), [&] {
    return d.slice(-1, shard_range(d.sizes[-1], world.rank, world.size));
  });
  dense::require_rows_match(arguments, problem);
  const Matrix whole = as_matrix(d);
  if (problem.b.rows != problem.d().columns) {
    arguments.reject("b has {} rows, but rank {}'s shard of d's {} columns is {}", problem.b.rows, world.rank,
                     whole.columns, problem.d().columns);
  }
  return {problem,
          {operation_of(options), options.strategy,
           padded_matrix(whole.dtype, whole.batches, whole.rows, whole.columns), problem.output, whole}};
}

/// A call, checked and planned.
class ScatterCall {
 public:
  template <class Options>
  ScatterCall(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d, const Options& options,
              const Launch& launch)
      : queue_(comm::WorldState::of(world).queue(operation_of(options), launch)), scatter_([&] {
          comm::WorldState& state = comm::WorldState::of(world);
          Arguments arguments(name_of(operation_of(options)), state.device, "the world");
          Checked checked = check(arguments, state, a, b, d, options);
          arguments.workspace(launch.workspace);
          problem_ = checked.gemm;
          checked.scatter.operand_type = a.dtype;
          return ScatterPlan(arguments, state, queue_, checked.scatter, workspace_);
        }()) {
    if (scatter_.route() != Route::fused) {
      plan_ = dense::plan_gemm(into(scatter_.term_at()), queue_, workspace_);
      return;
    }
    // A rank with no columns of its own still reports as many tiles as the others.
    const Schedule schedule = scatter_.schedule(problem_.b.empty() ? 0 : depth_of(problem_.a));
    plan_.mainloop = plan_mainloop(problem_.a, problem_.b, schedule, workspace_, schedule.tiling != wide_tiling);
    plan_.kernel = plan_.mainloop.kernel(ScatterParams::name, queue_.tier());
  }

  [[nodiscard]] Needs needs() const { return {workspace_.bytes(), plan_.kernel}; }

  void run(Workspace given) const {
    const auto alone = [&](const Output& term, std::byte* workspace) {
      dense::run_gemm(queue_, plan_, into(term), workspace);
    };
    const auto fused = [&](ScatterParams& params, const Grid& grid, std::byte* workspace) {
      params.mainloop =
          set_up_mainloop(queue_, plan_.mainloop, problem_.a, problem_.b, params.term.matrix.dtype, workspace);
      params.mainloop.schedule.order = params.protocol.tile_order_of(params.protocol.transfer.call.world.rank);
      params.alpha = problem_.alpha;
      queue_.launch(plan_.kernel, grid, params);
    };
    scatter_.run(workspace_, given, {alone, fused});
  }

 private:
  [[nodiscard]] dense::GemmProblem into(const Output& term) const {
    return {problem_.a, problem_.b, problem_.alpha, term};
  }

  Queue queue_;
  dense::GemmProblem problem_;
  WorkspaceLayout workspace_;
  ScatterPlan scatter_;
  dense::GemmPlan plan_;
};

}  // namespace

Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const std::variant<GemmReduceScatterOptions, GemmAllReduceOptions, GemmAllScatterOptions>& options) {
  return std::visit([&](const auto& given) { return needs_of<ScatterCall>(world, a, b, d, given); }, options);
}

}  // namespace detail::distributed

void gemm_reduce_scatter(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                         const GemmReduceScatterOptions& options, const Launch& launch) {
  detail::distributed::ScatterCall(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t gemm_reduce_scatter_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                                const Tensor& d, const GemmReduceScatterOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

void gemm_all_reduce(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                     const GemmAllReduceOptions& options, const Launch& launch) {
  detail::distributed::ScatterCall(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t gemm_all_reduce_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                            const Tensor& d, const GemmAllReduceOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

void gemm_all_scatter(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                      const GemmAllScatterOptions& options, const Launch& launch) {
  detail::distributed::ScatterCall(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t gemm_all_scatter_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                             const Tensor& d, const GemmAllScatterOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

}  // namespace tileweft
