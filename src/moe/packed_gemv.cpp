#include "moe/packed_gemv.hpp"

#include "gemm/common/gemv_plan.hpp"
#include "gemm/w4a16/gemv/plan.hpp"
#include "moe/gemv_params.hpp"

namespace tileweft::detail::moe {
namespace {

/// A product with 4-bit weights, as the plain GEMV sees it for one token.
struct PackedProduct {
  static constexpr int most_block_lines = w4a16::GemvParams::warps * warp_size * 2 / quant::WeightTile::outputs;

  bool is_up;
  const std::byte* weights;
  quant::PackedLayout layout;
  std::int64_t slot_steps;

  /// The token has its share of so many SMs, but a block has a thread for each pair of its outputs.
  [[nodiscard]] w4a16::W4Shape shape(const Slots& slots, int sms) const {
    const std::int64_t lines = is_up ? 2 * slot_steps * slots.top_k() : layout.lines();
    const auto blocks =
        static_cast<int>(std::max<std::int64_t>(sms / slots.tokens(), ceil_div(lines, most_block_lines)));
    return {1, 1, lines, is_up ? layout.steps : slot_steps * slots.top_k(), layout.weight_tile.bytes(), blocks};
  }

  /// Under any limit of SMs.
  [[nodiscard]] bool fits(const Slots& slots) const {
    w4a16::W4Shape fullest = shape(slots, 1);
    fullest.lines = most_block_lines;
    fullest.sms = 1;
    return !layout.gathers && !layout.weight_tile.by_lane && layout.n < 1 << 20 &&
           suits_gemv(fullest, PackedGemvParams::form(is_up));
  }

  void launch(const Queue& queue, const ExpertsProblem& problem, const Matrix& x, const Output& result) const {
    const w4a16::W4Shape own = shape(problem.slots, queue.processors);
    const auto tiles = static_cast<int>(is_up ? own.lines * quant::WeightTile::warp_tiles
                                              : ceil_div(layout.n, quant::WeightTile::warp_tile_outputs));
    const w4a16::GemvParams gemv = gemv_params(
        own, layout.weight_tile, weights, PackedGemvParams::form(is_up),
        gemv_input(x.row_slice({0, 1}), own.steps * quant::WeightTile::depth, {}), tiles, {1, {}, is_up, result});
    const PackedGemvParams params{gemv,
                                  Divisor(gemv.blocks()),
                                  Divisor(is_up ? tiles / problem.slots.top_k() : static_cast<int>(slot_steps)),
                                  static_cast<int>(layout.lines()),
                                  static_cast<int>(layout.n),
                                  problem.slots,
                                  is_up ? problem.gate_up_bias : problem.down_bias,
                                  problem.gate};
    queue.launch(PackedGemvParams::kernel(x.dtype, is_up),
                 {.blocks = gemv.blocks() * problem.slots.tokens(),
                  .dependent = true,
                  .shared_bytes = std::max(gemv.shared_bytes(), SmHalf::of(is_up).shared_bytes)},
                 params);
  }
};

std::array<PackedProduct, 2> products_of(const ExpertsProblem& problem) {
  const quant::PackedLayout gate_up = problem.gate_up.packed.value_or(quant::PackedLayout{});
  const quant::PackedLayout down = problem.down.packed.value_or(quant::PackedLayout{});
  return {
      {{true, problem.gate_up.matrix.data, gate_up, down.steps}, {false, problem.down.matrix.data, down, down.steps}}};
}

}  // namespace

bool fits_packed_gemv(const ExpertsProblem& problem, const Queue& queue) {
  return queue.tier() == Tier::sm90 && problem.gate.gating == Gating::interleaved &&
         std::ranges::all_of(products_of(problem),
                             [&](const PackedProduct& product) { return product.fits(problem.slots); });
}

void run_packed_gemv(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y) {
  const auto [up, down] = products_of(problem);
  const Matrix gated =
      scratch.matrix(problem.x.dtype, problem.slots.tokens(), problem.slots.top_k() * down.layout.positions());
  if (scratch.is_rehearsal()) return;
  up.launch(scratch.queue(), problem, problem.x, Output(gated));
  down.launch(scratch.queue(), problem, gated, y);
}

}  // namespace tileweft::detail::moe
