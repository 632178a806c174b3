#include "gemm/plan.hpp"

#include <map>
#include <utility>

namespace tileweft::detail {
namespace {

/// Choosing takes longer than a launch, and programs repeat their shapes.
GemmChoice remembered_choice(const GemmShape& shape, int gpu) {
  thread_local std::map<std::pair<GemmShape, int>, GemmChoice> known;
  if (const auto found = known.find({shape, gpu}); found != known.end()) return found->second;
  if (known.size() >= 4096) known.clear();
  return known[{shape, gpu}] = choose_gemm(shape, model_of(gpu));
}

}  // namespace

GemmShape shape_of(const GemmProblem& problem, int sms) {
  return {.batches = problem.d().batches,
          .m = problem.a.rows,
          .n = problem.b.rows,
          .k = problem.a.columns,
          .a = major_of(problem.a),
          .b = major_of(problem.b),
          .d_is_column_major = problem.d().is_column_major(),
          .sms = sms};
}

GemmPlan plan_gemm(const GemmProblem& problem, const GemmChoice& choice, const GpuModel& gpu, int sms,
                   WorkspaceLayout& workspace) {
  const Matrix& a = choice.transposed ? problem.b : problem.a;
  const Matrix& b = choice.transposed ? problem.a : problem.b;
  const LoopPlan loop = plan_loop(a, b, schedule_of(choice, shape_of(problem, sms), gpu), workspace);
  return {.kernel = loop.kernel(name_of(choice.pattern)),
          .transposed = choice.transposed,
          .dependent = !choice.in_step,
          .loop = loop};
}

GemmPlan plan_gemm(const GemmProblem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  if (problem.d().empty()) return {.kernel = "none"};
  if (!queue.device.is_cuda()) return {.kernel = "gemm_cpu", .transposed = problem.d().is_column_major()};
  const int gpu = queue.device.index;
  return plan_gemm(problem, remembered_choice(shape_of(problem, queue.processors), gpu), model_of(gpu),
                   queue.processors, workspace);
}

}  // namespace tileweft::detail
