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

std::int64_t shared_bytes(const W4Shape& shape, int stages, GemvForm form) {
  const GemvInput input{.tokens = static_cast<int>(shape.tokens),
                        .pitch = static_cast<int>(shape.steps * WeightTile::depth * 2 + 16),
                        .has_norm = form == GemvForm::with_norm};
  return stages * stage_bytes(shape) + input.shared_bytes() + sums_bytes(shape) +
         (form == GemvForm::alone ? 0 : GemvParams::warps * int{sizeof(Mbarrier)});
}

int stages_of(const W4Shape& shape, GemvForm form) {
  if (form != GemvForm::alone) return GemvParams::stages_of(form);
  constexpr int long_units = 20;  // For each warp.
  const bool is_long = gemv_block_warp_tiles(shape) * shape.steps >= long_units * GemvParams::warps;
  return is_long && shared_bytes(shape, GemvParams::many_stages, form) <= gemv_shared_bytes ? GemvParams::many_stages
                                                                                            : GemvParams::few_stages;
}

}  // namespace

std::int64_t gemv_block_warp_tiles(const W4Shape& shape) {
  return ceil_div(shape.lines * WeightTile::warp_tiles, shape.sms);
}

bool suits_gemv(const W4Shape& shape, GemvForm form) {
  // A unit's scales must be at most one vector for each lane.
  constexpr int most_bytes = WeightTile::code_bytes + WeightTile::warp_tiles * warp_size * int{sizeof(Vector)};
  const std::int64_t depth = shape.steps * WeightTile::depth;
  return shape.batches == 1 && shape.tokens <= most_gemv_tokens && depth > 0 && depth < gemv_shared_bytes &&
         shape.weight_tile_bytes <= most_bytes &&
         shared_bytes(shape, stages_of(shape, form), form) <= gemv_shared_bytes;
}

GemvForm gemv_form(const W4Shape& shape, const W4Problem& problem) {
  const Fusions& fusions = problem.fusions;
  const GemvForm form = fusions.norm ? GemvForm::with_norm : GemvForm::in_layer;
  // A sum can be scaled only if all lanes' inputs have one scale. A gather would have to follow the norm.
  const bool can_run = !problem.weight.weight_tile.by_lane && suits_gemv(shape, form) &&
                       (fusions.norm ? !problem.weight.gathers && suits_gemv_prologue(*fusions.norm, problem.x)
                                     : fusions.constant_weight);
  return can_run ? form : GemvForm::alone;
}

GemvParams gemv_params(const W4Shape& shape, const quant::WeightTile& weight_tile, const std::byte* weight,
                       GemvForm form, GemvInput input, int warp_tiles, const GemvResult& result) {
  const int stages = stages_of(shape, form);
  input.at = stages * stage_bytes(shape);
  const auto steps = static_cast<int>(shape.steps);
  const auto block_warp_tiles = static_cast<int>(gemv_block_warp_tiles(shape));
  const unsigned token_threads = GemvParams::warps * warp_size / std::bit_ceil(static_cast<unsigned>(input.tokens));
  return {.weight = weight,
          .weight_tile = weight_tile,
          .weight_tile_bytes = shape.weight_tile_bytes,
          .steps = Divisor(steps),
          .warp_tiles = warp_tiles,
          .block_warp_tiles = block_warp_tiles,
          .warp_units = Divisor(ceil_div(block_warp_tiles * steps, GemvParams::warps)),
          .stages = stages,
          .x = input,
          .sums_at = input.at + input.shared_bytes(),
          .barriers_at = input.at + input.shared_bytes() + static_cast<int>(sums_bytes(shape)),
          .token_thread_bits = std::countr_zero(token_threads),
          .result = result};
}

void launch_gemv(const Queue& queue, const W4Shape& shape, const W4Problem& problem, const Matrix& x) {
  const GemvForm form = gemv_form(shape, problem);
  const GemvParams params =
      gemv_params(shape, problem.weight.weight_tile, problem.packed, form,
                  gemv_input(x, shape.steps * WeightTile::depth, problem.fusions),
                  static_cast<int>(ceil_div(problem.weight.n, WeightTile::warp_tile_outputs)),
                  {problem.alpha, {problem.activation}, problem.fusions.is_gated(), problem.output});
  const int bytes = form == GemvForm::alone ? 0 : gemv_block_bytes(params.x, params.shared_bytes());
  queue.launch(GemvParams::kernel(x.dtype, form), {.blocks = params.blocks(), .dependent = true, .shared_bytes = bytes},
               params);
}

}  // namespace tileweft::detail::w4a16
