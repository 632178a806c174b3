#include "moe/gemv.hpp"

#include <bit>
#include <cmath>

#include "moe/gemv_params.hpp"
#include "moe/packed_gemv.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::moe {
namespace {

bool is_streamed(const Matrix& matrix) {
  return !matrix.empty() && matrix.is_whole_vectors() && matrix.columns < 1 << 20;
}

/// Enough warps that each has all its loads in flight at once, but only so many that all teams fit on an H100 together.
TeamShape team_for(int steps, int depth, std::int64_t items, int block_warps) {
  constexpr std::int64_t resident_warps = 2048;
  const auto fitting = static_cast<unsigned>(std::clamp<std::int64_t>(resident_warps / items, 1, block_warps));
  const unsigned warps = std::min(std::bit_ceil<unsigned>(ceil_div(steps, depth)), std::bit_floor(fitting));
  return {std::countr_zero(warps), steps, ceil_div(steps, static_cast<int>(warps))};
}

void launch(const Queue& queue, const std::string& kernel, const GemvParams& params, std::int64_t items, int teams) {
  const std::int64_t blocks = std::min<std::int64_t>(ceil_div(items, teams), queue.most_blocks(64));
  queue.launch(kernel + std::string(name_of(params.x.dtype)), {.blocks = static_cast<int>(blocks), .dependent = true},
               params);
}

void launch_dense(const Queue& queue, GemvParams params) {
  const std::int64_t pairs = params.slots.tokens() * params.down.rows / 2;
  params.row_sweeps = Divisor(static_cast<int>(ceil_div(2 * params.down.columns, GemvParams::sweep_bytes)));
  params.down_team =
      team_for(params.row_sweeps.value() * params.slots.top_k(), GemvParams::down_depth, pairs, GemvParams::down_warps);
  launch(queue, "experts_up_gemv_", params, params.gated.rows * params.gated.columns, GemvParams::up_warps);
  launch(queue, "experts_down_gemv_", params, pairs, GemvParams::down_warps >> params.down_team.log_warps);
}

void run_dense(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y) {
  const Matrix gated = scratch.matrix(problem.x.dtype, problem.slots.count(), problem.intermediate());
  if (scratch.is_rehearsal()) return;
  launch_dense(scratch.queue(), {problem.slots, problem.x, problem.gate_up.matrix, problem.down.matrix,
                                 problem.gate_up_bias, problem.down_bias, problem.gate, gated, y});
}

}  // namespace

bool suits_gemv(const ExpertsProblem& problem, const Queue& queue) {
  const Slots& slots = problem.slots;
  if (!queue.device.is_cuda() || problem.factors || slots.count() == 0 || slots.top_k() > warp_size ||
      slots.count() > 64 || !is_streamed(problem.x))
    return false;
  const bool is_packed = problem.down.packed.has_value();
  if (!(is_packed ? fits_packed_gemv(problem, queue)
                  : is_streamed(problem.gate_up.matrix) && is_streamed(problem.down.matrix)))
    return false;
  const double expert_bytes = (is_packed ? 1.5 : 6) * static_cast<double>(problem.hidden() * problem.intermediate());
  // An expert is read once for each slot that names it. That must cost less than the GEMMs' two other kernels do.
  constexpr double saved_seconds = 8e-6;
  const double chance = std::min(static_cast<double>(slots.top_k()) / slots.all_experts, 1.0);
  const double repeats = slots.experts * (slots.tokens() * chance - 1 + std::pow(1 - chance, slots.tokens()));
  return repeats * expert_bytes < saved_seconds * model_of(queue.device.index).memory_bytes_per_second;
}

void run_gemv(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y) {
  problem.down.packed ? run_packed_gemv(scratch, problem, y) : run_dense(scratch, problem, y);
}

}  // namespace tileweft::detail::moe
