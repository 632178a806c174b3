#pragma once

#include "gemm/w4a16/kernel/combiner.hpp"
#include "gemm/w4a16/kernel/weight_reader.hpp"

// What the 4-bit kernels of all tiers share.

namespace tileweft::detail::w4a16 {

/// Calls `action.operator()<Runs, Zeros>()`, so that the branches stay outside its loop.
template <class Action>
TILEWEFT_DEVICE void with_layout(const quant::Brick& brick, const Action& action) {
  const auto with_zeros = [&]<int Runs>() {
    if (brick.has_zeros) return action.template operator()<Runs, true>();
    action.template operator()<Runs, false>();
  };
  if (brick.runs == 1) return with_zeros.template operator()<1>();
  if (brick.runs == 2) return with_zeros.template operator()<2>();
  if (brick.runs == 3) return with_zeros.template operator()<3>();
  with_zeros.template operator()<4>();
}

/// Where a piece's operands start.
template <W4Form Form>
struct PieceStart {
  const std::byte* brick;
  Coordinates x;

  TILEWEFT_DEVICE PieceStart(const W4Params& params, const Piece& piece) {
    const Cell cell = W4Seat<Form>::cell(params.work, piece.tile);
    const std::int64_t line = cell.batch * params.weight.batch_lines + cell.column;
    brick = params.weight.data + (line * params.work.steps + piece.begin) * params.weight.brick_bytes;
    x = {piece.begin * quant::Brick::depth, cell.row * Form.tokens, cell.batch * params.x_batch_step};
  }
};

/// A warp's work on its slab of every piece. `multiply.operator()<Runs, Zeros>(sums, piece)` adds a piece's products.
template <W4Form Form, Half Type, class Multiply>
TILEWEFT_DEVICE void consume_pieces(const W4Params& params, Shares& shares, int warp, const Multiply& multiply) {
  const Combiner<Form> combiner(params, shares, warp);
  ptx::wait_for_earlier_kernel();
  for (const Piece piece : W4Seat<Form>::pieces(params.work)) {
    SlabSums<Form.tokens> sums{};
    if (piece.begin < piece.end) {
      with_layout(params.weight.brick,
                  [&]<int Runs, bool Zeros>() { multiply.template operator()<Runs, Zeros>(sums, piece); });
    }
    combiner.take(sums, piece.tile, [&](int tile) {
      const Cell cell = W4Seat<Form>::cell(params.work, tile);
      SlabStore<Form.tokens>(params.output, cell.batch, cell.row * Form.tokens,
                             cell.column * quant::Brick::outputs + warp * quant::Brick::slab_outputs)
          .write(sums, params.alpha * weight_unit(Type));
      ptx::sync_warp();
    });
  }
}

}  // namespace tileweft::detail::w4a16
