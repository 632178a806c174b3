#include "gemm/w4a16/gemv/plan.hpp"

#include <bit>

#include "gemm/common/gemv_plan.hpp"

namespace tileweft::detail::w4a16 {
namespace {

using quant::WeightTile;

int stage_bytes(const W4Shape& shape) { return GemvParams::warps / WeightTile::warp_tiles * shape.weight_tile_bytes; }

/// Each warp leaves a sum for each warp tile that it has units of.
std::int64_t sums_bytes(const W4Shape& shape) {
  return (gemv_block_warp_tiles(shape) + GemvParams::warps) * shape.tokens * WeightTile::warp_tile_outputs * 4;
}

GemvMemory memory_of(const W4Shape& shape, const GemvInput& input) {
  constexpr int long_units = 20;  // For each warp.
  const bool is_long = gemv_block_warp_tiles(shape) * shape.steps >= long_units * GemvParams::warps;
  const int most = is_long ? GemvParams::many_stages : GemvParams::few_stages;
  return plan_gemv_memory(input, sums_bytes(shape), stage_bytes(shape), GemvParams::few_stages,
                          input.is_early ? GemvParams::early_stages : most);
}

}  // namespace

std::int64_t gemv_block_warp_tiles(const W4Shape& shape) {
  return ceil_div(shape.lines * WeightTile::warp_tiles, shape.sms);
}

bool suits_gemv(const W4Shape& shape, const Fusions& fusions) {
  // A unit's scales must be at most one vector for each lane.
  constexpr int most_bytes = WeightTile::code_bytes + WeightTile::warp_tiles * warp_size * int{sizeof(Vector)};
  const std::int64_t depth = shape.steps * WeightTile::depth;
  return shape.batches == 1 && shape.tokens <= most_gemv_tokens && depth > 0 && depth < gemv_shared_bytes &&
         shape.weight_tile_bytes <= most_bytes &&
         memory_of(shape, gemv_input({.rows = shape.tokens}, depth, fusions)).stages >= GemvParams::few_stages;
}

void launch_gemv(const Queue& queue, const W4Shape& shape, const W4Problem& problem, const Matrix& x) {
  GemvInput input = gemv_input(x, shape.steps * WeightTile::depth, problem.fusions);
  const GemvMemory memory = memory_of(shape, input);
  input.at = memory.stages * stage_bytes(shape);
  const auto steps = static_cast<int>(shape.steps);
  const auto warp_tiles = static_cast<int>(ceil_div(problem.weight.n, WeightTile::warp_tile_outputs));
  const auto block_warp_tiles = static_cast<int>(gemv_block_warp_tiles(shape));
  const unsigned token_threads = GemvParams::warps * warp_size / std::bit_ceil(static_cast<unsigned>(input.tokens));
  queue.launch(GemvParams::kernel(x.dtype),
               {.blocks = ceil_div(warp_tiles, block_warp_tiles), .dependent = true, .shared_bytes = memory.bytes},
               GemvParams{.weight = problem.packed,
                          .weight_tile = problem.weight.weight_tile,
                          .weight_tile_bytes = shape.weight_tile_bytes,
                          .steps = Divisor(steps),
                          .warp_tiles = warp_tiles,
                          .block_warp_tiles = block_warp_tiles,
                          .warp_units = Divisor(ceil_div(block_warp_tiles * steps, GemvParams::warps)),
                          .stages = memory.stages,
                          .x = input,
                          .sums_at = input.at + input.shared_bytes(),
                          .token_thread_bits = std::countr_zero(token_threads),
                          .result = {problem.alpha, {problem.activation}, problem.fusions.is_gated(), problem.output}});
}

}  // namespace tileweft::detail::w4a16
