#include <algorithm>
#include <bit>

#include "conv/cpu.hpp"
#include "conv/plan.hpp"
#include "kernels/streaming.hpp"
#include "planning/mainloop_setup.hpp"
#include "tileweft/conv.hpp"

namespace tileweft {
namespace detail::conv {
namespace {

constexpr std::string_view operation = "conv2d_wgrad";

/// A call, checked and planned.
struct WgradCall {
  WgradProblem problem;
  Queue queue;
  WorkspaceLayout workspace;
  std::optional<WgradPlan> plan;  ///< For a GPU.

  WgradCall(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw, const WgradOptions& options,
            const Launch& launch) {
    Arguments arguments(operation, x.device, "x");
    problem = check_wgrad(arguments, x, dy, dw, options);
    arguments.workspace(launch.workspace);
    queue = make_queue(operation, x.device, launch, processor_count(x.device));
    if (x.device.is_cuda()) plan = plan_wgrad(problem, queue, workspace);
  }
};

Scatter scatter_of(const WgradPlan& plan, const WgradProblem& problem) {
  const auto& [x, dy] = plan.operands;
  return {.dw = problem.dw,
          .c = problem.c.value_or(Stack{}),
          .beta = problem.beta,
          .swapped = plan.choice.swapped,
          .bundle_filters = dy.line(),
          .dy_taps = dy.walked_h.taps,
          .weights = x.extent(),
          .line = x.line(),
          .folded_taps = x.folded_taps(),
          .has_windows = x.window.taps > 1,
          .window_pitch = Divisor(x.window_pitch()),
          .tap_columns = Divisor(round_up(x.line(), box_side)),
          .bundle_channels = Divisor(x.bundle_channels),
          .group_filters = Divisor(problem.group_filters()),
          .taps_of_row = Divisor(problem.w.taps)};
}

StoreParams store_of(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem) {
  const MainloopPlan mainloop{.type = {}, .a = {}, .b = {}, .schedule = std::get<Schedule>(plan.work)};
  if (plan.stores_output && plan.output) return set_up_store(queue, mainloop, *plan.output, problem.alpha);
  return {.map = {}, .last_map = {}, .way = StoreParams::Way::lines, .alpha = problem.alpha, .output = Output()};
}

/// How many warps issue loads. One warp takes longer to work out a step's im2col coordinates than a small tile takes to
/// multiply, so four warps gain up to a fifth. But each delays the first stage, and with wider tiles they lose 3%.
int loaders_for(const Tiling& tiling, bool is_pointwise) {
  return !is_pointwise && tiling.rows + tiling.columns <= 3 * box_side ? 4 : 1;
}

void multiply_slices(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, std::byte* workspace,
                     const Matrix& partials) {
  const auto& [x, dy] = plan.operands;
  const auto& schedule = std::get<Schedule>(plan.work);
  const bool swapped = plan.choice.swapped;
  const Tiling& tiling = plan.choice.tiling;
  const ImageOperand& a = swapped ? x : dy;
  const ImageOperand& b = swapped ? dy : x;
  const std::optional<Matrix> a_matrix = a.as_matrix();
  const std::optional<Matrix> b_matrix = b.as_matrix();
  const bool is_pointwise = a_matrix && b_matrix && queue.capabilities().has_tma;
  MainloopParams mainloop{.a = {}, .b = {}, .schedule = schedule};
  if (is_pointwise) {
    mainloop.a = {map_of(queue, *a_matrix, box_side / tiling.across), 0, b.extent() <= tiling.cluster_columns()};
    mainloop.b = {map_of(queue, *b_matrix, box_side / tiling.down), 0, a.extent() <= tiling.cluster_rows()};
  } else {
    mainloop.a.map = set_up_images(queue, a, workspace + (swapped ? plan.x_at : plan.dy_at));
    mainloop.b.map = set_up_images(queue, b, workspace + (swapped ? plan.dy_at : plan.x_at));
  }
  const int slice_steps = std::max(schedule.long_steps, schedule.k_steps);
  // About what memory delivers before the first loads. More would only delay them.
  constexpr std::int64_t prefetch_bytes = 2 << 20;
  const std::int64_t pixel_bytes = 2 * round_up(x.source.first.columns + dy.source.first.columns, box_side);
  const std::int64_t pixels =
      std::min(prefetch_bytes / pixel_bytes, std::int64_t{plan.choice.slices} * slice_steps * box_side);
  queue.launch(plan.kernel, {schedule.blocks(), plan.choice.tiling.cluster_blocks(), !plan.choice.in_step},
               WgradParams{.mainloop = mainloop,
                           .store = store_of(queue, plan, problem),
                           .a = params_of(a),
                           .b = params_of(b),
                           .bundles = Divisor(x.bundles),
                           .rows = Divisor(plan.operands.rows()),
                           .columns = Divisor(plan.operands.columns()),
                           .slices = Divisor(plan.choice.slices),
                           .slice_steps = slice_steps,
                           .steps = plan.operands.steps(),
                           .loaders = loaders_for(tiling, is_pointwise),
                           .is_pointwise = is_pointwise,
                           .scatters = partials.empty() && !plan.stores_output,
                           // Under a limit on SMs, an early start would occupy SMs that are meant for other kernels.
                           .starts_sum_early = !partials.empty() && queue.processors >= processor_count(queue.device),
                           .partials = partials.empty() ? Matrix{} : partials,
                           .a_prefetch = prefetch_of(a, pixels),
                           .b_prefetch = prefetch_of(b, pixels),
                           .scatter = scatter_of(plan, problem)});
}

/// The dense GEMM stores dw itself, or the partial sums of each image.
void multiply_densely(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, std::byte* workspace,
                      const Matrix& partials) {
  const Output output = plan.stores_output && plan.output ? *plan.output : Output(partials);
  dense::GemmProblem product = (plan.stores_output ? pointwise_product(problem, output) : plane_products(problem))
                                   .value_or(dense::GemmProblem());
  product.output = output;
  dense::run_gemm(queue, std::get<dense::GemmPlan>(plan.work), product, workspace);
}

void sum_depthwise(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, std::byte* workspace,
                   const Matrix& partials) {
  const auto& work = std::get<DepthwiseWork>(plan.work);
  const DepthwiseParams params{.work = work,
                               .x = stage_images(queue, plan.operands.x, workspace + plan.x_at),
                               .dy = stage_images(queue, plan.operands.dy, workspace + plan.dy_at),
                               .h = problem.h,
                               .w = problem.w,
                               .partials = partials};
  queue.launch(plan.kernel, {.blocks = std::min(work.tiles * work.slices, queue.processors), .dependent = true},
               params);
}

void sum_slices(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, Matrix partials) {
  const int rows = static_cast<int>(partials.rows);
  partials.rows *= plan.operands.x.bundles;
  partials.columns = partials.row_stride;
  partials.batches = 1;
  const std::int64_t quads = partials.rows * partials.columns / 4;
  // Split the slices over more teams until there are enough threads to keep L2 busy.
  int teams_log2 = 0;
  while (teams_log2 < 4 && (SumSlicesParams::depth << teams_log2) < plan.choice.slices && quads << teams_log2 < 1 << 16)
    ++teams_log2;
  // Partials that the next inputs push out of L2 would be written to memory, for nothing.
  const int band_log2 = std::holds_alternative<Schedule>(plan.work) ? std::countr_zero(unsigned{patch_rows}) : 0;
  const bool has_whole_lines = quads % 8 == 0 && teams_log2 <= 2;
  const Output plain = plan.output.value_or(Output());
  const Output output = plan.choice.swapped ? plain.transposed() : plain;
  const Matrix& dw = output.matrix;
  const bool is_flat = plan.output && output.aligned && output.addend_count == 0 && dw.rows == rows &&
                       dw.columns == partials.columns && dw.row_stride == dw.columns &&
                       (dw.batches == 1 || dw.batch_stride == rows * dw.columns);
  const SumSlicesParams params{.partials = partials.data,
                               .slice_bytes = static_cast<std::int64_t>(padded_bytes(partials)),
                               .quads = static_cast<int>(quads),
                               .band_log2 = band_log2,
                               .band_quads = Divisor(static_cast<int>(partials.columns / 4) << band_log2),
                               .rows = Divisor(rows),
                               .slices = plan.choice.slices,
                               .teams_log2 = teams_log2,
                               .alpha = problem.alpha,
                               .discards = has_whole_lines && plan.streams_past_cache,
                               .scatters = !plan.output,
                               .is_flat = is_flat,
                               .output = output,
                               .scatter = scatter_of(plan, problem)};
  const int blocks = StreamingKernel::grid_for(ceil_div(quads << teams_log2, StreamingKernel::threads), queue).blocks;
  queue.launch("sum_slices", {.blocks = blocks, .dependent = true}, params);
}

}  // namespace

void run_wgrad(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, std::byte* workspace) {
  const Matrix partials = plan.partials.placed_at(workspace + plan.partials_at);
  if (std::holds_alternative<DepthwiseWork>(plan.work)) {
    sum_depthwise(queue, plan, problem, workspace, partials);
  } else if (std::holds_alternative<dense::GemmPlan>(plan.work)) {
    multiply_densely(queue, plan, problem, workspace, partials);
  } else {
    multiply_slices(queue, plan, problem, workspace, partials);
  }
  if (!partials.empty()) sum_slices(queue, plan, problem, partials);
}

std::pair<std::string, int> wgrad_kernel_for(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                             const WgradOptions& options) {
  const WgradCall call(x, dy, dw, options, {});
  if (!call.plan) return {"wgrad_cpu", 1};
  return {call.plan->kernel, call.plan->choice.slices};
}

}  // namespace detail::conv

void conv2d_wgrad(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw, const WgradOptions& options,
                  const Launch& launch) {
  const detail::conv::WgradCall call(x, dy, dw, options, launch);
  if (!call.plan) return wgrad_on_cpu(call.problem, call.queue.processors);
  const detail::Memory workspace =
      claim_workspace(detail::conv::operation, call.workspace, launch.workspace, call.queue);
  run_wgrad(call.queue, *call.plan, call.problem, workspace.get());
}

std::size_t conv2d_wgrad_workspace_bytes(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                         const WgradOptions& options) {
  return detail::conv::WgradCall(x, dy, dw, options, {}).workspace.bytes();
}

}  // namespace tileweft
