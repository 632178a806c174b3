#include "tileweft/gemm.hpp"

#include "copy/batch_folding.hpp"
#include "gemm/dense/cpu.hpp"
#include "gemm/dense/direct.hpp"
#include "gemm/dense/dot/params.hpp"
#include "gemm/dense/dot/plan.hpp"
#include "gemm/dense/gated/plan.hpp"
#include "gemm/dense/gemv/plan.hpp"
#include "gemm/dense/plan.hpp"
#include "kernels/streaming.hpp"
#include "planning/mainloop_setup.hpp"
#include "planning/prefetch_plan.hpp"
#include "runtime/counters.hpp"

namespace tileweft {
namespace detail::dense {
namespace {

/// A call of `gemm` itself, checked and planned.
struct PlannedCall : GemmCall {
  UnfusedSteps unfused;
  BatchFolding folding;
  std::optional<GemvPlan> gemv;  ///< If one of these is set, it takes the place of `plan`.
  std::optional<GemmPlan> gated;
  std::optional<DotPlan> dot;
  std::optional<DirectChoice> direct;

  PlannedCall(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
              const Launch& launch)
      : GemmCall("gemm", a, b, d, options, launch) {
    const bool has_kernel = queue.device.is_cuda() && !problem.d().empty();
    if (has_kernel) gemv = plan_gemv(problem, queue);
    if (gemv) return;
    unfused.take_norm(problem.fusions, problem.a, problem.output, workspace);
    if (has_kernel) gated = plan_gated(problem, queue, workspace);
    if (gated) return;
    unfused.take_gating(problem.fusions, problem.output, problem.activation, workspace);
    if (has_kernel) {
      if (problem.b.batch_stride == 0) folding.plan(problem.a, problem.output, workspace);
      dot = plan_dot(problem, model_of(queue.device.index), workspace);
      if (!dot) direct = choose_direct(problem, model_of(queue.device.index));
    }
    if (!dot && !direct) plan = plan_gemm(problem, queue, workspace);
  }
};

void launch_fix_up(const Queue& queue, const GemmParams& gemm) {
  const Schedule& schedule = gemm.mainloop.schedule;
  const Tiling& tiling = schedule.tiling;
  const int quads = schedule.stream_k.tiles * tiling.cluster_rows() * tiling.cluster_columns() / 4;
  // With enough teams, each thread makes one round trip to L2.
  int teams_log2 = 0;
  while (teams_log2 < 4 && FixUpParams::depth << teams_log2 < schedule.stream_k.pieces) ++teams_log2;
  Grid grid = StreamingKernel::grid_for(ceil_div(quads << teams_log2, StreamingKernel::threads), queue);
  grid.dependent = true;
  queue.launch(
      fix_up_name, grid,
      FixUpParams{.schedule = schedule,
                  .partials = gemm.partials,
                  .quads = quads,
                  .teams_log2 = teams_log2,
                  .accumulator_vectors = Divisor(tiling.columns / 8),
                  .cluster_accumulators = Divisor(tiling.tiles_per_cluster() * tiling.rows / Hopper::warp_rows),
                  .alpha = gemm.store.alpha,
                  .function = gemm.function,
                  .output = gemm.store.output});
}

}  // namespace

GemmCall::GemmCall(std::string_view operation, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                   const GemmOptions& options, const Launch& launch) {
  Arguments arguments(operation, a.device, "a");
  problem = check_operands(arguments, a, b, d, options);
  problem.fusions = check_fusions(arguments, options, problem.a, problem.d());
  require_rows_match(arguments, problem);
  require_columns_match(arguments, problem);
  arguments.workspace(launch.workspace);
  queue = make_queue(operation, a.device, launch, processor_count(a.device));
}

GemmParams set_up_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  const GemmProblem oriented = plan.transposed ? problem.transposed() : problem;
  MainloopParams mainloop =
      set_up_mainloop(queue, plan.mainloop, oriented.a, oriented.b, oriented.d().dtype, workspace);
  mainloop.prefetch = plan_prefetch(oriented.a, oriented.b, plan.mainloop.schedule, model_of(queue.device.index));
  return {.mainloop = mainloop,
          .store = set_up_store(queue, plan.mainloop, oriented.output, oriented.alpha),
          .function = {problem.activation},
          .partials = plan.partials_at ? reinterpret_cast<Vector*>(workspace + *plan.partials_at) : nullptr,
          .counters = mainloop.schedule.stream_k.pieces == 2 ? counters_of(queue) : nullptr};
}

void run_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  if (problem.d().empty()) return;
  if (!queue.device.is_cuda()) return gemm_on_cpu(plan.transposed ? problem.transposed() : problem, queue.processors);
  const GemmParams params = set_up_gemm(queue, plan, problem, workspace);
  queue.launch(plan.kernel, plan.grid(), params);
  if (params.mainloop.schedule.stream_k.needs_fix_up()) launch_fix_up(queue, params);
}

std::string gemm_kernel_for(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options) {
  const PlannedCall call(a, b, d, options, {});
  if (call.gemv) return call.gemv->kernel;
  if (call.gated) return call.gated->kernel;
  if (call.dot) return DotParams::kernel(a.dtype);
  return call.direct ? call.direct->form.kernel(a.dtype) : call.plan.kernel;
}

}  // namespace detail::dense

void gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options,
          const Launch& launch) {
  detail::dense::PlannedCall call(a, b, d, options, launch);
  const detail::Memory workspace = claim_workspace("gemm", call.workspace, launch.workspace, call.queue);
  call.unfused.run_before(call.queue, workspace.get(), call.problem.a, call.problem.output);
  call.folding.copy_in(call.queue, workspace.get(), call.problem.a, call.problem.output);
  if (call.gemv) {
    call.queue.launch(call.gemv->kernel, call.gemv->grid, call.gemv->params);
  } else if (call.gated) {
    run_gated(call.queue, *call.gated, call.problem, workspace.get());
  } else if (call.dot) {
    run_dot(call.queue, *call.dot, call.problem, workspace.get());
  } else if (call.direct) {
    run_direct(call.queue, *call.direct, call.problem);
  } else {
    run_gemm(call.queue, call.plan, call.problem, workspace.get());
  }
  call.folding.copy_out(call.queue, workspace.get());
  call.unfused.run_after(call.queue, workspace.get());
}

std::size_t gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                 const GemmOptions& options) {
  return detail::dense::PlannedCall(a, b, d, options, {}).workspace.bytes();
}

}  // namespace tileweft
