#include "tileweft/gemm.hpp"

#include "copy/batch_folding.hpp"
#include "gemm/dense/cpu.hpp"
#include "gemm/dense/direct.hpp"
#include "gemm/dense/plan.hpp"
#include "planning/mainloop_setup.hpp"

namespace tileweft {
namespace detail::dense {
namespace {

/// A call of `gemm` itself, checked and planned.
struct PlannedCall : GemmCall {
  BatchFolding folding;
  std::optional<DirectChoice> direct;  ///< If it is set, it takes the place of `plan`.

  PlannedCall(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
              const Launch& launch)
      : GemmCall("gemm", a, b, d, options, launch) {
    if (queue.device.is_cuda() && !problem.d().empty()) {
      if (problem.b.batch_stride == 0) folding.plan(problem.a, problem.output, workspace);
      direct = choose_direct(problem, model_of(queue.device.index));
    }
    if (!direct) plan = plan_gemm(problem, queue, workspace);
  }
};

}  // namespace

GemmCall::GemmCall(std::string_view operation, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                   const GemmOptions& options, const Launch& launch) {
  Arguments arguments(operation, a.device, "a");
  problem = check_operands(arguments, a, b, d, options);
  require_rows_match(arguments, problem);
  require_columns_match(arguments, problem);
  arguments.workspace(launch.workspace);
  queue = make_queue(operation, a.device, launch, processor_count(a.device));
}

GemmParams set_up_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  const GemmProblem oriented = plan.transposed ? problem.transposed() : problem;
  MainloopParams mainloop =
      set_up_mainloop(queue, plan.mainloop, oriented.a, oriented.b, oriented.d().dtype, workspace);
  if (plan.dependent)
    mainloop.prefetch = plan_prefetch(oriented.a, oriented.b, plan.mainloop.schedule, model_of(queue.device.index));
  return {mainloop, set_up_store(queue, plan.mainloop, oriented.output, oriented.alpha), {problem.activation}};
}

void run_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  if (problem.d().empty()) return;
  if (!queue.device.is_cuda()) return gemm_on_cpu(plan.transposed ? problem.transposed() : problem, queue.processors);
  queue.launch(plan.kernel, plan.grid(), set_up_gemm(queue, plan, problem, workspace));
}

std::string gemm_kernel_for(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options) {
  const PlannedCall call(a, b, d, options, {});
  return call.direct ? call.direct->form.kernel(a.dtype) : call.plan.kernel;
}

}  // namespace detail::dense

void gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
          const Launch& launch) {
  detail::dense::PlannedCall call(a, b, d, options, launch);
  const detail::Memory workspace = claim_workspace("gemm", call.workspace, launch.workspace, call.queue);
  call.folding.copy_in(call.queue, workspace.get(), call.problem.a, call.problem.output);
  if (call.direct) {
    run_direct(call.queue, *call.direct, call.problem);
  } else {
    run_gemm(call.queue, call.plan, call.problem, workspace.get());
  }
  call.folding.copy_out(call.queue, workspace.get());
}

std::size_t gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                 const GemmOptions& options) {
  return detail::dense::PlannedCall(a, b, d, options, {}).workspace.bytes();
}

}  // namespace tileweft
