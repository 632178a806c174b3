#include "tileweft/gemm.hpp"

#include "gemm/dense/cpu.hpp"
#include "gemm/dense/plan.hpp"
#include "planning/mainloop_setup.hpp"

namespace tileweft {
namespace detail::dense {
namespace {

GemmCall plan_call(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
                   const Launch& launch) {
  GemmCall call("gemm", a, b, d, options, launch);
  call.plan = plan_gemm(call.problem, call.queue, call.workspace);
  return call;
}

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
  return plan_call(a, b, d, options, {}).plan.kernel;
}

}  // namespace detail::dense

void gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
          const Launch& launch) {
  const detail::dense::GemmCall call = detail::dense::plan_call(a, b, d, options, launch);
  const detail::Memory workspace = claim_workspace("gemm", call.workspace, launch.workspace, call.queue);
  run_gemm(call.queue, call.plan, call.problem, workspace.get());
}

std::size_t gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                 const GemmOptions& options) {
  return detail::dense::plan_call(a, b, d, options, {}).workspace.bytes();
}

}  // namespace tileweft
