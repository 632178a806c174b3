#include "gemm/dense/plan.hpp"

#include <algorithm>
#include <tuple>

#include "runtime/memo.hpp"

namespace tileweft::detail::dense {

GemmShape shape_of(const GemmProblem& problem, int sms) {
  return {.batches = problem.d().batches,
          .m = problem.a.rows,
          .n = problem.b.rows,
          .k = depth_of(problem.a),
          .a = major_of(problem.a),
          .b = major_of(problem.b),
          .d_is_column_major = problem.d().is_column_major(),
          .sms = sms,
          .is_16_bit = size_of(problem.a.dtype) == 2};
}

GemmPlan plan_gemm(const GemmProblem& problem, const GemmChoice& choice, const GpuModel& gpu, int sms,
                   WorkspaceLayout& workspace, bool only_k_major) {
  const Matrix& a = choice.transposed ? problem.b : problem.a;
  const Matrix& b = choice.transposed ? problem.a : problem.b;
  const MainloopPlan mainloop =
      plan_mainloop(a, b, schedule_of(choice, shape_of(problem, sms), gpu), workspace, only_k_major);
  const std::size_t bytes = partial_bytes(mainloop.schedule);
  return {.kernel = mainloop.kernel(kernel_prefix(choice.kind), gpu.tier),
          .transposed = choice.transposed,
          .dependent = !choice.in_step,
          .mainloop = mainloop,
          .partials_at = bytes > 0 ? std::optional(workspace.reserve(bytes)) : std::nullopt};
}

GemmPlan plan_gemm(const GemmProblem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  if (problem.d().empty()) return {.kernel = "none"};
  if (!queue.device.is_cuda()) return {.kernel = "gemm_cpu", .transposed = problem.d().is_column_major()};
  const int gpu = queue.device.index;
  const GemmShape shape = shape_of(problem, queue.processors);

  struct Known {
    GemmChoice choice;
    /// Added to the workspace, so that its size does not depend on a limit on SMs.
    std::size_t padding;
    GemmPlan in_place;  ///< The last plan for operands that need no staging. It is reused unless it needs workspace.
  };
  const GpuModel& model = model_of(gpu);
  thread_local Memo<std::tuple<GemmShape, DType, int>, Known> plans;
  Known& known = plans.get({shape, problem.a.dtype, gpu}, [&] {
    const GemmChoice choice = choose_gemm(shape, model);
    return Known{choice, most_partial_bytes(shape, model) - partial_bytes(schedule_of(choice, shape, model)), {}};
  });
  workspace.reserve(known.padding);
  const auto plan = [&] { return plan_gemm(problem, known.choice, model, queue.processors, workspace); };
  if (needs_staging(problem.a) || needs_staging(problem.b)) return plan();
  if (known.in_place.kernel.empty() || known.in_place.partials_at) known.in_place = plan();
  return known.in_place;
}

void plan_for_tile(GemmCall& call, std::string_view prefix, int columns) {
  if (call.problem.d().empty()) return;
  const int index = call.queue.device.index;
  const GpuModel& gpu = model_of(index);
  GemmShape shape = shape_of(call.problem, call.queue.processors);
  shape.a = shape.b = Major::k;
  thread_local Memo<std::tuple<GemmShape, int, int>, GemmChoice> known;
  const GemmChoice choice = known.get({shape, columns, index}, [&] {
    std::vector<GemmChoice> choices = gemm_choices(shape, gpu);
    std::erase_if(choices, [&](const GemmChoice& each) {
      return each.kind != KernelKind::dense || each.tiling.columns != columns;
    });
    if (choices.empty())
      fail(ErrorKind::unsupported, "{}: tiles of {} columns cannot cover this result", prefix, columns);
    return std::ranges::min(choices, {},
                            [&](const GemmChoice& each) { return estimate_microseconds(each, shape, gpu); });
  });
  call.plan = plan_gemm(call.problem, choice, gpu, call.queue.processors, call.workspace, /*only_k_major=*/true);
  call.plan.kernel = call.plan.mainloop.kernel(prefix, gpu.tier);
}

}  // namespace tileweft::detail::dense
