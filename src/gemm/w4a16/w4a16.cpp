#include "tileweft/w4a16.hpp"

#include "copy/batch_folding.hpp"
#include "copy/copy.hpp"
#include "gemm/w4a16/cpu.hpp"
#include "gemm/w4a16/early_read.hpp"
#include "gemm/w4a16/gather.hpp"
#include "gemm/w4a16/plan.hpp"
#include "planning/mainloop_setup.hpp"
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
  BatchFolding folding;
  std::optional<W4Plan> plan;  ///< Unset on the CPU, and if the output is empty.

  W4Call(const ConstTensor& x, const PackedWeight& weight, const Tensor& y, const GemmOptions& options,
         const Launch& launch) {
    Arguments arguments(operation, x.device, "x");
    problem = check_w4a16(arguments, x, weight, y, options);
    arguments.workspace(launch.workspace);
    queue = make_queue(x.dtype == DType::f16 ? operation : "w4a16_gemm in bf16", x.device, launch,
                       processor_count(x.device), x.dtype == DType::f16 ? Tier::sm70 : Tier::sm80);
    if (x.device.is_cuda() && !problem.weight.batched) folding.plan(problem.x, problem.output, workspace);
    if (x.device.is_cuda() && !problem.y().empty()) plan = plan_w4a16(problem, queue, workspace);
  }
};

}  // namespace

void run_w4a16(const Queue& queue, const W4Plan& plan, const W4Problem& problem, std::byte* workspace) {
  const bool read_early = may_read_early(queue, problem);  // Staging x writes only to the workspace.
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
  const quant::PackedLayout& weight = problem.weight;
  const W4Params params{
      .x = x.empty() ? TensorMap{} : map_of(queue, x, plan.form.tokens),
      .x_batch_step = x.batch_stride == 0 ? 0 : 1,
      .weight = {.data = problem.packed,
                 .weight_tile = weight.weight_tile,
                 .weight_tile_bytes = weight.weight_tile.bytes(),
                 .batch_lines = weight.batched ? static_cast<int>(weight.lines()) : 0,
                 .read_once = plan.work.order.count() * plan.work.sides() == weight.batches * weight.lines(),
                 .read_early = read_early},
      .stages = plan.form.stages(weight.weight_tile),
      .work = plan.work,
      .partials = reinterpret_cast<Vector*>(workspace + plan.partials_at),
      .counters = plan.work.sharers > 0 ? counters_of(queue) : nullptr,
      .alpha = problem.alpha,
      .function = {problem.activation},
      .output = problem.output};
  queue.launch(
      plan.kernel,
      {.blocks = plan.work.blocks * plan.work.sides(), .cluster_blocks = plan.work.paired ? 2 : 0, .dependent = true},
      params);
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
  if (!x.device.is_cuda()) return w4a16_on_cpu(call.problem, call.queue.processors);
  const detail::Memory workspace =
      claim_workspace(detail::w4a16::operation, call.workspace, launch.workspace, call.queue);
  call.folding.copy_in(call.queue, workspace.get(), call.problem.x, call.problem.output);
  if (call.plan) run_w4a16(call.queue, *call.plan, call.problem, workspace.get());
  call.folding.copy_out(call.queue, workspace.get());
}

std::size_t w4a16_gemm_workspace_bytes(const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                                       const GemmOptions& options) {
  return detail::w4a16::W4Call(x, weight, y, options, {}).workspace.bytes();
}

}  // namespace tileweft
