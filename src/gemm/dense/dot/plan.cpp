#include "gemm/dense/dot/plan.hpp"

#include "gemm/dense/dot/params.hpp"
#include "kernels/streaming.hpp"
#include "runtime/counters.hpp"

namespace tileweft::detail::dense {
namespace {

std::int64_t elements_of(const Matrix& matrix) { return matrix.batches * matrix.rows * matrix.columns; }

}  // namespace

std::optional<DotPlan> plan_dot(const GemmProblem& problem, const GpuModel& gpu, WorkspaceLayout& workspace) {
  // Every element reads its two rows by itself. For more elements, that takes longer than TMA's short steps.
  constexpr int most_elements = 16;
  constexpr int round_depth = StreamingKernel::threads * DotParams::loads * 8;
  const std::int64_t elements = elements_of(problem.d());
  if (elements > most_elements || problem.a.columns <= round_depth || size_of(problem.a.dtype) != 2 ||
      !problem.a.has_aligned_rows() || !problem.b.has_aligned_rows())
    return std::nullopt;
  const std::int64_t slices =
      std::min(ceil_div(problem.a.columns, round_depth),
               ceil_div<std::int64_t>(StreamingKernel::blocks_per_sm * gpu.sms() / 2, elements));
  return DotPlan{static_cast<int>(slices), workspace.reserve(sizeof(float) * elements * slices)};
}

void run_dot(const Queue& queue, const DotPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  const auto items = static_cast<int>(elements_of(problem.d()) * plan.slices);
  Grid grid = StreamingKernel::grid_for(items, queue);
  grid.dependent = true;
  queue.launch(DotParams::kernel(problem.a.dtype), grid,
               DotParams{.a = problem.a,
                         .b = problem.b,
                         .items = items,
                         .slices = Divisor(plan.slices),
                         .rows = Divisor(static_cast<int>(problem.a.rows)),
                         .columns = Divisor(static_cast<int>(problem.b.rows)),
                         .partials = reinterpret_cast<float*>(workspace + plan.partials_at),
                         .counters = counters_of(queue),
                         .alpha = problem.alpha,
                         .function = {problem.activation},
                         .output = problem.output});
}

}  // namespace tileweft::detail::dense
