#include <algorithm>

#include "conv/cpu.hpp"
#include "conv/plan.hpp"
#include "kernels/loop_setup.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/conv.hpp"

namespace tileweft {
namespace detail {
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

void sum_slices(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, Matrix partials) {
  const ImageOperand& x = plan.operands.x;
  partials.batches = x.bundles;
  const std::int64_t octets = partials.batches * partials.rows * partials.columns / 8;
  // Lanes share slices until there are enough threads to keep L2 busy.
  int ways_log2 = 0;
  while (ways_log2 < 5 && (4 << ways_log2) < plan.choice.slices && octets << ways_log2 < 1 << 15) ++ways_log2;
  const Output output = plan.output.value_or(Output());
  const SumSlicesParams params{.partials = partials,
                               .slices = plan.choice.slices,
                               .ways_log2 = ways_log2,
                               .alpha = problem.alpha,
                               .scatters = !plan.output,
                               .output = plan.choice.swapped ? output.transposed() : output,
                               .scatter = {.dw = problem.dw,
                                           .c = problem.c.value_or(Stack{}),
                                           .beta = problem.beta,
                                           .swapped = plan.choice.swapped,
                                           .bundle_filters = plan.operands.dy.line(),
                                           .line = x.line(),
                                           .folded_taps = x.folded_taps(),
                                           .has_windows = x.window.taps > 1,
                                           .window_pitch = Divisor(x.window_pitch()),
                                           .tap_columns = Divisor(round_up(x.line(), box_side)),
                                           .bundle_channels = Divisor(x.bundle_channels),
                                           .group_filters = Divisor(problem.group_filters()),
                                           .taps_of_row = Divisor(problem.w.taps)}};
  const std::int64_t pieces = ceil_div(octets << ways_log2, StreamingKernel::threads);
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(pieces, std::int64_t{SumSlicesParams::blocks_per_sm} * queue.processors));
  queue.launch("sum_slices", {.blocks = blocks, .dependent = true}, params);
}

}  // namespace

void run_wgrad(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, std::byte* workspace) {
  const bool swapped = plan.choice.swapped;
  const auto& [x, dy] = plan.operands;
  const OperandParams x_map{set_up_images(queue, x, workspace + plan.x_at), 0};
  const OperandParams dy_map{set_up_images(queue, dy, workspace + plan.dy_at), 0};
  const Matrix partials = plan.partials.placed_at(workspace + plan.partials_at);
  const bool is_direct = partials.empty() && plan.output;
  const LoopPlan loop{.type = {}, .a = {}, .b = {}, .schedule = plan.schedule};
  Grid grid = loop.grid();
  grid.dependent = true;
  queue.launch(plan.kernel, grid,
               WgradParams{.loop = {swapped ? x_map : dy_map, swapped ? dy_map : x_map, plan.schedule},
                           .store = set_up_store(queue, loop, is_direct ? *plan.output : Output(partials),
                                                 is_direct ? problem.alpha : 1),
                           .a = params_of(swapped ? x : dy),
                           .b = params_of(swapped ? dy : x),
                           .bundles = Divisor(x.bundles),
                           .rows = Divisor(problem.h.positions()),
                           .columns = Divisor(problem.w.positions()),
                           .steps = ceil_div(problem.pixels(), box_side),
                           .loaders = plan.choice.tiling.columns == box_side && plan.schedule.k_steps >= 128 ? 4 : 1});
  if (!is_direct) sum_slices(queue, plan, problem, partials);
}

std::pair<std::string, int> wgrad_kernel_for(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                             const WgradOptions& options) {
  const WgradCall call(x, dy, dw, options, {});
  if (!call.plan) return {"wgrad_cpu", 1};
  return {call.plan->kernel, call.plan->choice.slices};
}

}  // namespace detail

void conv2d_wgrad(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw, const WgradOptions& options,
                  const Launch& launch) {
  const detail::WgradCall call(x, dy, dw, options, launch);
  if (!call.plan) return wgrad_on_cpu(call.problem, call.queue.processors);
  const detail::Memory workspace = claim_workspace(detail::operation, call.workspace, launch.workspace, call.queue);
  run_wgrad(call.queue, *call.plan, call.problem, workspace.get());
}

std::size_t conv2d_wgrad_workspace_bytes(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                         const WgradOptions& options) {
  return detail::WgradCall(x, dy, dw, options, {}).workspace.bytes();
}

}  // namespace tileweft
