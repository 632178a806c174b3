#include "tileweft/w4a16.hpp"

#include "copy/batch_folding.hpp"
#include "copy/copy.hpp"
#include "gemm/w4a16/cpu.hpp"
#include "gemm/w4a16/early_read.hpp"
#include "gemm/w4a16/gather.hpp"
#include "gemm/w4a16/gemv/plan.hpp"
#include "gemm/w4a16/plan.hpp"
#include "planning/mainloop_setup.hpp"
#include "planning/prefetch_plan.hpp"
#include "runtime/counters.hpp"

namespace tileweft {
namespace detail::w4a16 {
namespace {

constexpr std::string_view operation = "w4a16_gemm";

/// A call, checked and planned.
struct W4Call {
  W4Problem problem;
  Queue queue;
  WorkspaceLayout workspace;
  UnfusedSteps unfused;
  BatchFolding folding;
  std::optional<W4Plan> plan;  ///< Unset on the CPU, and if the output is empty.

  W4Call(const ConstTensor& x, const PackedWeight& weight, const Tensor& y, const GemmOptions& options,
         const Launch& launch) {
    Arguments arguments(operation, x.device, "x");
    problem = check_w4a16(arguments, x, weight, y, options);
    arguments.workspace(launch.workspace);
    queue = make_queue(x.dtype == DType::f16 ? operation : "w4a16_gemm in bf16", x.device, launch,
                       processor_count(x.device), x.dtype == DType::f16 ? Tier::sm70 : Tier::sm80);
    Fusions& fusions = problem.fusions;
    if (!can_fuse_norm(problem, queue)) unfused.take_norm(fusions, problem.x, problem.output, workspace);
    // A lane has two adjacent outputs, so its epilogue can gate only those.
    if (!x.device.is_cuda() || fusions.gating != Gating::interleaved || fusions.gated_bias)
      unfused.take_gating(fusions, problem.output, problem.activation, workspace);
    if (x.device.is_cuda() && !problem.weight.batched) folding.plan(problem.x, problem.output, workspace);
    if (x.device.is_cuda() && !problem.y().empty()) plan = plan_w4a16(problem, queue, workspace);
  }
};

/// Weights that are read early are already on their way.
void set_up_prefetch(W4Params& params, const W4Plan& plan, const Matrix& x, const GpuModel& gpu) {
  const Work& work = params.work;
  if (work.order.batches > 1 || params.weight.read_early) return;
  const ClusterTile extent = first_wave_extent(work.order, work.stream_k, work.clusters);
  PrefetchParams::Parts parts = first_wave_parts(work.stream_k, work.steps, work.splits.value());
  parts.step_bytes = params.weight.weight_tile_bytes;
  const std::int64_t line_bytes = plan.shape.steps * parts.step_bytes;
  const std::int64_t outputs = std::int64_t{extent.column} * work.sides() * plan.form.outputs;
  const auto lines = static_cast<int>(std::min(plan.shape.lines, ceil_div(outputs, quant::WeightTile::outputs)));
  params.weight_prefetch = {.a = {params.weight.data, line_bytes, lines}, .parts = parts, .blocks = work.blocks()};
  params.weight_prefetch.set_lines(gpu.memory_bytes_per_second, line_bytes, W4Params::weight_lines);
  parts.step_bytes = 2 * quant::WeightTile::depth;
  params.x_prefetch = {
      .a = rows_to_prefetch(x, std::int64_t{extent.row} * plan.form.tokens), .parts = parts, .blocks = work.blocks()};
  params.x_prefetch.set_lines(gpu.memory_bytes_per_second, 2 * x.columns, W4Params::x_lines);
}

void launch_tiles(const Queue& queue, const W4Plan& plan, const Work& work, const W4Problem& problem, const Matrix& x,
                  bool read_early, std::byte* workspace) {
  const quant::PackedLayout& weight = problem.weight;
  W4Params params{.x = x.empty() ? TensorMap{} : map_of(queue, x, plan.form.tokens),
                  .x_batch_step = x.batch_stride == 0 ? 0 : 1,
                  .weight = {.data = problem.packed,
                             .weight_tile = weight.weight_tile,
                             .weight_tile_bytes = weight.weight_tile.bytes(),
                             .lines = static_cast<int>(weight.lines()),
                             .batch_lines = weight.batched ? static_cast<int>(weight.lines()) : 0,
                             .read_once = plan.form.loaded_lines() == 1 && plan.shape.tokens <= plan.form.tokens,
                             .read_early = read_early},
                  .stages = plan.form.stages(weight.weight_tile),
                  .work = work,
                  .partials = reinterpret_cast<Vector*>(workspace + plan.partials_at),
                  .counters = work.stream_k.tiles > 0 ? counters_of(queue) : nullptr,
                  .alpha = problem.alpha,
                  .function = {problem.activation},
                  .is_gated = problem.fusions.is_gated(),
                  .output = problem.output};
  set_up_prefetch(params, plan, x, model_of(queue.device.index));
  queue.launch(plan.kernel,
               {.blocks = work.blocks(),
                .cluster_blocks = work.cluster_blocks() > 1 ? work.cluster_blocks() : 0,
                .dependent = true},
               params);
}

}  // namespace

void run_w4a16(const Queue& queue, const W4Plan& plan, const W4Problem& problem, std::byte* workspace) {
  // Staging x writes only to the workspace.
  const bool read_early = problem.fusions.constant_weight || may_read_early(queue, problem);
  Matrix x = problem.x;
  if (plan.x_at) {
    const Matrix staged = staged_x(problem).placed_at(workspace + *plan.x_at);
    x.batches = staged.batches;
    if (problem.weight.gathers) {
      gather_columns(queue, x, problem.columns(), staged);
    } else {
      copy_matrix(queue, x, staged);
    }
    x = staged;
  }
  plan.work ? launch_tiles(queue, plan, *plan.work, problem, x, read_early, workspace)
            : launch_gemv(queue, plan.shape, problem, x);
  note_launch(queue, problem);
}

std::string w4a16_kernel_for(const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                             const GemmOptions& options) {
  const W4Call call(x, weight, y, options, {});
  if (call.problem.y().empty()) return "none";
  return call.plan ? call.plan->kernel : "w4a16_cpu";
}

}  // namespace detail::w4a16

void w4a16_gemm(const ConstTensor& x, const PackedWeight& weight, const Tensor& y, const GemmOptions& options,
                const Launch& launch) {
  detail::w4a16::W4Call call(x, weight, y, options, launch);
  const detail::Memory workspace =
      claim_workspace(detail::w4a16::operation, call.workspace, launch.workspace, call.queue);
  call.unfused.run_before(call.queue, workspace.get(), call.problem.x, call.problem.output);
  if (!x.device.is_cuda()) w4a16_on_cpu(call.problem, call.queue.processors);
  call.folding.copy_in(call.queue, workspace.get(), call.problem.x, call.problem.output);
  if (call.plan) run_w4a16(call.queue, *call.plan, call.problem, workspace.get());
  call.folding.copy_out(call.queue, workspace.get());
  call.unfused.run_after(call.queue, workspace.get());
}

std::size_t w4a16_gemm_workspace_bytes(const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                                       const GemmOptions& options) {
  return detail::w4a16::W4Call(x, weight, y, options, {}).workspace.bytes();
}

}  // namespace tileweft
