#include "gemm/dense/gemv/plan.hpp"

#include "gemm/common/gemv_plan.hpp"

namespace tileweft::detail::dense {
namespace {

bool can_run_gemv(const GemmProblem& problem) {
  const Matrix& a = problem.a;
  const Fusions& fusions = problem.fusions;
  return problem.d().batches == 1 && a.rows <= most_gemv_tokens && size_of(a.dtype) == 2 && a.columns > 0 &&
         a.columns < gemv_shared_bytes && a.columns % GemvParams::slice_depth == 0 && a.has_aligned_rows() &&
         problem.b.has_aligned_rows() && !fusions.gated_bias &&
         (!fusions.norm || suits_gemv_prologue(*fusions.norm, a));
}

}  // namespace

std::optional<GemvPlan> plan_gemv(const GemmProblem& problem, const Queue& queue) {
  const Fusions& fusions = problem.fusions;
  if (!(fusions.norm || fusions.constant_weight) || !queue.capabilities().has_tma || !can_run_gemv(problem))
    return std::nullopt;
  const Matrix& b = problem.b;
  const auto depth = static_cast<int>(b.columns);
  const auto bands = static_cast<int>(ceil_div(b.rows, GemvParams::band_outputs));
  // So few long rows would leave most SMs idle, where the GEMM splits K.
  if (2 * bands < model_of(queue.device.index).sms() && depth > 8192) return std::nullopt;
  const int blocks = std::min(bands, queue.processors);
  const int round_outputs = blocks * GemvParams::band_outputs;
  const int step_depth = std::min(depth, GemvParams::most_step_depth);
  const std::int64_t row_bytes = 2 * b.row_stride;
  const bool is_halved = fusions.gating == Gating::halves;
  GemvParams params{.weight = b.data,
                    .pair_bytes = is_halved ? row_bytes : 2 * row_bytes,
                    .odd_bytes = is_halved ? b.rows / 2 * row_bytes : row_bytes,
                    .outputs = static_cast<int>(b.rows),
                    .full_rounds = static_cast<int>(b.rows / round_outputs),
                    .last_band_outputs = round_up(ceil_div(static_cast<int>(b.rows % round_outputs), blocks), 2),
                    .steps = ceil_div(depth, step_depth),
                    .step_bytes = 2 * step_depth,
                    .stages = 0,
                    .x = gemv_input(problem.a, depth, fusions),
                    .result = {problem.alpha, {problem.activation}, fusions.is_gated(), problem.output}};
  const int other_bytes = GemvParams::control_bytes + params.x.shared_bytes();
  const int bytes = gemv_block_bytes(params.x, other_bytes + GemvParams::producers * params.stage_bytes());
  params.stages = std::min((bytes - other_bytes) / params.stage_bytes(), GemvParams::most_stages);
  if (params.stages < GemvParams::producers) return std::nullopt;
  params.x.at = GemvParams::control_bytes + params.stages * params.stage_bytes();
  return GemvPlan{GemvParams::kernel(b.dtype, params.x.has_norm),
                  {.blocks = blocks, .dependent = true, .shared_bytes = bytes},
                  params};
}

}  // namespace tileweft::detail::dense
