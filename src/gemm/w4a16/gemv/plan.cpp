#include "gemm/w4a16/gemv/plan.hpp"

namespace tileweft::detail::w4a16 {
namespace {

using quant::WeightTile;

struct GemvLayout {
  int stages;
  std::int64_t x_at;
  std::int64_t x_pitch;
  std::int64_t sums_at;
  std::int64_t end;

  /// The tokens' rows start in different banks. Each warp leaves a sum for each warp tile that it has units of.
  GemvLayout(const W4Shape& shape, int stages)
      : stages(stages),
        x_at(std::int64_t{stages} * GemvParams::warps / WeightTile::warp_tiles * shape.weight_tile_bytes),
        x_pitch(shape.steps * WeightTile::depth * 2 + 16),
        sums_at(x_at + shape.tokens * x_pitch),
        end(sums_at +
            (gemv_block_warp_tiles(shape) + GemvParams::warps) * shape.tokens * WeightTile::warp_tile_outputs * 4) {}
};

GemvLayout layout_of(const W4Shape& shape) {
  const GemvLayout deep(shape, GemvParams::many_stages);
  constexpr int long_units = 20;  // For each warp.
  const bool is_long = gemv_block_warp_tiles(shape) * shape.steps >= long_units * GemvParams::warps;
  return is_long && deep.end <= GemvParams::shared_bytes ? deep : GemvLayout(shape, GemvParams::few_stages);
}

}  // namespace

std::int64_t gemv_block_warp_tiles(const W4Shape& shape) {
  return ceil_div(shape.lines * WeightTile::warp_tiles, shape.sms);
}

bool suits_gemv(const W4Shape& shape) {
  // A unit's scales must be at most one vector for each lane.
  constexpr int most_bytes = WeightTile::code_bytes + WeightTile::warp_tiles * warp_size * int{sizeof(Vector)};
  return shape.batches == 1 && shape.tokens <= GemvParams::most_tokens && shape.steps > 0 &&
         shape.weight_tile_bytes <= most_bytes && layout_of(shape).end <= GemvParams::shared_bytes;
}

void launch_gemv(const Queue& queue, const W4Shape& shape, const W4Problem& problem, const Matrix& x) {
  const GemvLayout layout = layout_of(shape);
  const auto steps = static_cast<int>(shape.steps);
  const auto warp_tiles = static_cast<int>(ceil_div(problem.y().columns, WeightTile::warp_tile_outputs));
  const auto block_warp_tiles = static_cast<int>(gemv_block_warp_tiles(shape));
  queue.launch(GemvParams::kernel(x.dtype), {.blocks = ceil_div(warp_tiles, block_warp_tiles), .dependent = true},
               GemvParams{.weight = problem.packed,
                          .weight_tile = problem.weight.weight_tile,
                          .weight_tile_bytes = shape.weight_tile_bytes,
                          .steps = Divisor(steps),
                          .warp_tiles = warp_tiles,
                          .block_warp_tiles = block_warp_tiles,
                          .warp_units = Divisor(ceil_div(block_warp_tiles * steps, GemvParams::warps)),
                          .stages = layout.stages,
                          .x = x.data,
                          .x_row_bytes = 2 * x.row_stride,
                          .x_bytes = static_cast<int>(2 * x.columns),
                          .tokens = static_cast<int>(shape.tokens),
                          .x_at = static_cast<int>(layout.x_at),
                          .x_pitch = static_cast<int>(layout.x_pitch),
                          .sums_at = static_cast<int>(layout.sums_at),
                          .alpha = problem.alpha,
                          .function = {problem.activation},
                          .output = problem.output});
}

}  // namespace tileweft::detail::w4a16
