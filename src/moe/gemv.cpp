#include "moe/gemv.hpp"

#include <bit>
#include <cmath>

#include "moe/gemv_params.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::moe {
namespace {

bool is_streamed(const Matrix& matrix) {
  return !matrix.empty() && matrix.is_whole_vectors() && matrix.columns < 1 << 20;
}

bool can_stream(const ExpertsProblem& problem, const grouped::Weights& weights) {
  if (!weights.packed) return is_streamed(weights.matrix);
  return !weights.packed->gathers && problem.gate.gating == Gating::interleaved && weights.inputs() > 0 &&
         weights.inputs() % 8 == 0 && weights.inputs() < 1 << 20;
}

/// Enough warps that each has all its loads in flight at once, but only so many that all teams fit on an H100 together.
TeamShape team_for(int steps, int depth, std::int64_t items, int block_warps) {
  constexpr std::int64_t resident_warps = 2048;
  const auto fitting = static_cast<unsigned>(std::clamp<std::int64_t>(resident_warps / items, 1, block_warps));
  const unsigned warps = std::min(std::bit_ceil<unsigned>(ceil_div(steps, depth)), std::bit_floor(fitting));
  return {std::countr_zero(warps), steps, ceil_div(steps, static_cast<int>(warps))};
}

PackedStack stack_of(const quant::PackedLayout& layout) {
  return {layout.weight_tile, layout.weight_tile.bytes(), static_cast<int>(layout.lines()),
          Divisor(static_cast<int>(layout.steps))};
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

void launch_packed(const Queue& queue, GemvParams params, const quant::PackedLayout& gate_up,
                   const quant::PackedLayout& down) {
  constexpr int warps = GemvParams::packed_warps;
  constexpr int outputs = quant::WeightTile::warp_tile_outputs;
  const Slots& slots = params.slots;
  params.packed_gate_up = stack_of(gate_up);
  params.packed_down = stack_of(down);
  const std::int64_t up_items = slots.count() * ceil_div(gate_up.n, outputs);
  const std::int64_t down_items = slots.tokens() * ceil_div(down.n, outputs);
  params.up_team = team_for(static_cast<int>(gate_up.steps), GemvParams::packed_depth, up_items, warps);
  params.down_team =
      team_for(static_cast<int>(down.steps) * slots.top_k(), GemvParams::packed_depth, down_items, warps);
  launch(queue, "experts_up_w4a16_gemv_", params, up_items, warps >> params.up_team.log_warps);
  launch(queue, "experts_down_w4a16_gemv_", params, down_items, warps >> params.down_team.log_warps);
}

}  // namespace

bool suits_gemv(const ExpertsProblem& problem, const Queue& queue) {
  const Slots& slots = problem.slots;
  if (!queue.device.is_cuda() || problem.factors || slots.count() == 0 || slots.top_k() > warp_size ||
      slots.count() > 64 || !is_streamed(problem.x) || !can_stream(problem, problem.gate_up) ||
      !can_stream(problem, problem.down))
    return false;
  const auto expert_weights = static_cast<double>(3 * problem.hidden() * problem.intermediate());
  // In 4 bits the GEMMs stream faster, once they have enough tiles to fill the GPU.
  if (problem.down.packed) return slots.tokens() == 1 || slots.count() * expert_weights < 1e8;
  // An expert is read once for each slot that names it. That must cost less than the GEMMs' two other kernels do.
  constexpr double saved_seconds = 8e-6;
  const double chance = std::min(static_cast<double>(slots.top_k()) / slots.all_experts, 1.0);
  const double repeats = slots.experts * (slots.tokens() * chance - 1 + std::pow(1 - chance, slots.tokens()));
  return repeats * 2 * expert_weights < saved_seconds * model_of(queue.device.index).memory_bytes_per_second;
}

void run_gemv(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y) {
  const Matrix gated = scratch.matrix(problem.x.dtype, problem.slots.count(), problem.intermediate());
  if (scratch.is_rehearsal()) return;
  const GemvParams params{problem.slots,
                          problem.x,
                          problem.gate_up.matrix,
                          problem.down.matrix,
                          problem.gate_up_bias,
                          problem.down_bias,
                          problem.gate,
                          gated,
                          y};
  const auto& [gate_up, down] = std::tie(problem.gate_up.packed, problem.down.packed);
  gate_up&& down ? launch_packed(scratch.queue(), params, *gate_up, *down) : launch_dense(scratch.queue(), params);
}

}  // namespace tileweft::detail::moe
