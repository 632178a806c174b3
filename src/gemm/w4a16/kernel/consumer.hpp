#pragma once

#include "gemm/w4a16/kernel/combiner.hpp"
#include "gemm/w4a16/kernel/weight_reader.hpp"

// What the 4-bit kernels of all tiers share.

namespace tileweft::detail::w4a16 {

/// Calls `action.operator()<Runs, Zeros>()` for the weight tile's layout, so that these branches stay outside the
/// mainloop.
template <class Action>
TILEWEFT_DEVICE void with_layout(const quant::WeightTile& weight_tile, const Action& action) {
  const auto with_zeros = [&]<int Runs>() {
    if (weight_tile.has_zeros) return action.template operator()<Runs, true>();
    action.template operator()<Runs, false>();
  };
  if (weight_tile.runs == 1) return with_zeros.template operator()<1>();
  if (weight_tile.runs == 2) return with_zeros.template operator()<2>();
  if (weight_tile.runs == 3) return with_zeros.template operator()<3>();
  with_zeros.template operator()<4>();
}

/// Where a piece's operands start.
template <W4Form Form>
struct PieceStart {
  const std::byte* weight_tile;
  Coordinates x;

  TILEWEFT_DEVICE PieceStart(const W4Params& params, const Piece& piece) {
    const ClusterTile cluster_tile = BlockPosition<Form>::cluster_tile(params.work, piece.tile);
    const std::int64_t line = cluster_tile.batch * params.weight.batch_lines + cluster_tile.column;
    weight_tile = params.weight.data + (line * params.work.steps + piece.begin) * params.weight.weight_tile_bytes;
    x = {piece.begin * quant::WeightTile::depth, cluster_tile.row * Form.tokens,
         cluster_tile.batch * params.x_batch_step};
  }
};

/// A consumer warp's work on its warp tile of every piece: mainloop, stream-K fix-up and epilogue.
/// `multiply.operator()<Runs, Zeros>(accumulator, piece)` is the mainloop.
template <W4Form Form, Half Type, class Multiply>
TILEWEFT_DEVICE void consume_pieces(const W4Params& params, Shares& shares, int warp, const Multiply& multiply) {
  const Combiner<Form> combiner(params, shares, warp);
  ptx::wait_for_earlier_kernel();
  for (const Piece piece : BlockPosition<Form>::pieces(params.work)) {
    WarpAccumulator<Form.tokens> accumulator{};
    if (piece.begin < piece.end) {
      with_layout(params.weight.weight_tile,
                  [&]<int Runs, bool Zeros>() { multiply.template operator()<Runs, Zeros>(accumulator, piece); });
    }
    combiner.take(accumulator, piece.tile, [&](int tile) {
      const ClusterTile cluster_tile = BlockPosition<Form>::cluster_tile(params.work, tile);
      W4Epilogue<Form.tokens>(
          params.output, cluster_tile.batch, cluster_tile.row * Form.tokens,
          cluster_tile.column * quant::WeightTile::outputs + warp * quant::WeightTile::warp_tile_outputs)
          .write(accumulator, params.alpha * weight_unit(Type), params.function);
      ptx::sync_warp();
    });
  }
}

}  // namespace tileweft::detail::w4a16
