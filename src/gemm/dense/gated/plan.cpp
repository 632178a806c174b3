#include "gemm/dense/gated/plan.hpp"

#include <algorithm>
#include <tuple>

#include "gemm/dense/gated/params.hpp"
#include "planning/mainloop_setup.hpp"
#include "planning/prefetch_plan.hpp"
#include "runtime/memo.hpp"

namespace tileweft::detail::dense {
namespace {

/// The gates and the ups, as two batches.
Matrix halves_of(const GemmProblem& problem) {
  const Matrix& b = problem.b;
  const bool is_interleaved = problem.fusions.gating == Gating::interleaved;
  return {b.data,
          b.dtype,
          2,
          b.rows / 2,
          b.columns,
          (is_interleaved ? 1 : b.rows / 2) * b.row_stride,
          (is_interleaved ? 2 : 1) * b.row_stride,
          b.column_stride};
}

GemmChoice quickest_gated(const GemmShape& shape, const GpuModel& gpu) {
  std::vector<GemmChoice> choices;
  for (const TileForm& form : gated_forms) {
    for (int down = 1; down <= (shape.m > Hopper::rows && form.rows == Hopper::rows ? 2 : 1); ++down)
      choices.push_back({KernelKind::dense, false, {.columns = form.columns, .down = down, .rows = form.rows}});
  }
  return std::ranges::min(choices, {}, [&](const GemmChoice& each) { return estimate_microseconds(each, shape, gpu); });
}

std::optional<GemmChoice> choose_gated(const GemmShape& shape, const GpuModel& gpu) {
  GemmShape whole = shape;
  whole.sms = gpu.sms();
  // The gate kernel has to start, and the sums travel to it in f32.
  constexpr double start_microseconds = 3;
  const double sums_bytes = sizeof(float) * static_cast<double>(shape.batches * shape.m) * static_cast<double>(shape.n);
  const double unfused = estimate_microseconds(choose_gemm(whole, gpu), whole, gpu) + start_microseconds +
                         2e6 * sums_bytes / gpu.memory_bytes_per_second;
  if (estimate_microseconds(quickest_gated(whole, gpu), whole, gpu) > unfused) return std::nullopt;
  return quickest_gated(shape, gpu);
}

}  // namespace

std::optional<GemmPlan> plan_gated(const GemmProblem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  const Matrix halves = halves_of(problem);
  // The kernel does not cut a longer sum into runs.
  const bool is_short = problem.a.columns > 0 && problem.a.columns <= longest_run * 3 / 8;
  if (!problem.fusions.is_gated() || problem.fusions.gated_bias || !queue.capabilities().has_wgmma || !is_short ||
      size_of(halves.dtype) != 2 || problem.b.batch_stride != 0 || halves.batch_stride == 0 || !is_loadable(halves) ||
      problem.d().is_column_major())
    return std::nullopt;
  const int index = queue.device.index;
  const GpuModel& gpu = model_of(index);
  GemmShape shape = shape_of(problem, queue.processors);
  shape.a = shape.b = Major::k;
  if (shape.batches * ceil_div(shape.m, Hopper::short_rows) * ceil_div(shape.n, gated_forms.front().columns) >
      max_cluster_tiles)
    return std::nullopt;
  thread_local Memo<std::tuple<GemmShape, int>, std::optional<GemmChoice>> known;
  const std::optional<GemmChoice> choice = known.get({shape, index}, [&] { return choose_gated(shape, gpu); });
  if (!choice) return std::nullopt;
  Schedule schedule = schedule_of(*choice, shape, gpu);
  schedule.halved_tiles = 0;
  schedule.clusters = std::min(schedule.clusters, schedule.items());
  const MainloopPlan mainloop = plan_mainloop(problem.a, halves, schedule, workspace, /*only_k_major=*/true);
  return GemmPlan{.kernel = mainloop.kernel(gated_name, gpu.tier), .dependent = true, .mainloop = mainloop};
}

void run_gated(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace) {
  const Schedule& schedule = plan.mainloop.schedule;
  MainloopPlan half = plan.mainloop;
  half.schedule.tiling.columns /= 2;
  MainloopParams mainloop = set_up_mainloop(queue, half, problem.a, halves_of(problem), problem.d().dtype, workspace);
  mainloop.schedule = schedule;
  // Only a single wave starts on consecutive rows of b.
  if (schedule.items() <= schedule.clusters)
    mainloop.prefetch = plan_prefetch(problem.a, problem.b, schedule, model_of(queue.device.index));
  queue.launch(
      plan.kernel, plan.grid(),
      GatedParams{mainloop, set_up_store(queue, half, problem.output, 1), {}, problem.alpha, {problem.activation}});
}

}  // namespace tileweft::detail::dense
