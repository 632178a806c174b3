#include "tileweft/gemm.hpp"

#include "gemm/dense/cpu.hpp"
#include "gemm/dense/params.hpp"
#include "gemm/dense/plan.hpp"
#include "planning/mainloop_setup.hpp"

namespace tileweft {
namespace detail::dense {
namespace {

/// A call, checked and planned.
struct GemmCall {
  GemmProblem problem;
  Queue queue;
  WorkspaceLayout workspace;
  GemmPlan plan;

  GemmCall(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
           const Launch& launch) {
    Arguments arguments("gemm", a.device, "a");
    problem = check_operands(arguments, a, b, d, options);
    require_rows_match(arguments, problem);
    require_columns_match(arguments, problem);
    arguments.workspace(launch.workspace);
    queue = make_queue("gemm", a.device, launch, processor_count(a.device));
    plan = plan_gemm(problem, queue, workspace);
  }
};

}  // namespace

void run_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  if (problem.d().empty()) return;
  const GemmProblem oriented = plan.transposed ? problem.transposed() : problem;
  if (!queue.device.is_cuda()) return gemm_on_cpu(oriented, queue.processors);
  MainloopParams mainloop =
      set_up_mainloop(queue, plan.mainloop, oriented.a, oriented.b, oriented.d().dtype, workspace);
  if (plan.dependent)
    mainloop.prefetch = plan_prefetch(oriented.a, oriented.b, plan.mainloop.schedule, model_of(queue.device.index));
  Grid grid = plan.mainloop.grid();
  grid.dependent = plan.dependent;
  queue.launch(
      plan.kernel, grid,
      GemmParams{mainloop, set_up_store(queue, plan.mainloop, oriented.output, oriented.alpha), {problem.activation}});
}

std::string gemm_kernel_for(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options) {
  return GemmCall(a, b, d, options, {}).plan.kernel;
}

}  // namespace detail::dense

void gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
          const Launch& launch) {
  const detail::dense::GemmCall call(a, b, d, options, launch);
  const detail::Memory workspace = claim_workspace("gemm", call.workspace, launch.workspace, call.queue);
  run_gemm(call.queue, call.plan, call.problem, workspace.get());
}

std::size_t gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                 const GemmOptions& options) {
  return detail::dense::GemmCall(a, b, d, options, {}).workspace.bytes();
}

}  // namespace tileweft
