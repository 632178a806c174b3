#pragma once

#include "gemm/w4a16/kernel/block_position.hpp"
#include "gemm/w4a16/kernel/epilogue.hpp"
#include "gemm/w4a16/kernel/weight_reader.hpp"
#include "kernels/epilogue/partials.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

// What the 4-bit kernels of all tiers share.

namespace tileweft::detail::w4a16 {

/// Where a piece's operands start.
template <W4Form Form>
struct PieceStart {
  const std::byte* weight_tile;
  Coordinates x;
  int line;  ///< Of that weight tile, within its batch.

  TILEWEFT_DEVICE PieceStart(const W4Params& params, const Piece& piece) {
    const ClusterTile cluster_tile = BlockPosition<Form>::cluster_tile(params.work, piece.tile);
    line = BlockPosition<Form>::first_warp_tile(cluster_tile) / quant::WeightTile::warp_tiles;
    const std::int64_t earlier_lines = cluster_tile.batch * params.weight.batch_lines + line;
    weight_tile =
        params.weight.data + (earlier_lines * params.work.steps + piece.begin) * params.weight.weight_tile_bytes;
    x = {piece.begin * quant::WeightTile::depth, cluster_tile.row * Form.tokens,
         cluster_tile.batch * params.x_batch_step};
  }
};

/// Adds up the pieces of a tile that stream-K has shared. Returns whether this warp got the sum.
template <W4Form Form>
TILEWEFT_DEVICE bool add_pieces(const W4Params& params, WarpAccumulator<Form.tokens>& accumulator, const Piece& piece,
                                int warp) {
  const Work& work = params.work;
  if (piece.tile >= work.stream_k.tiles) return true;
  constexpr int warps = Form.warps();
  const int place = (piece.tile * work.sides() + BlockPosition<Form>::side(work)) * warps + warp;
  const int stride = work.stream_k.pieces > 2 ? work.stream_k.tiles * work.sides() * warps : 0;
  constexpr int loads =
      Form.blocks_per_sm() == 1 && Form.loaded_lines() == 1 && Form.capabilities().moves_registers ? 16 : 8;
  return PartialSums<Form.tokens / 2, loads>(params.partials, place, stride)
      .meet(accumulator, piece.number, work.stream_k.pieces, params.counters[place]);
}

/// A consumer warp's work on its warp tile of every piece: mainloop, sums across blocks, and epilogue.
/// `multiply.operator()<Runs, Zeros>(accumulator, piece)` is the mainloop. `add_splits(accumulator)` adds up the splits
/// of a cluster, and returns whether this warp got the sum.
template <W4Form Form, Half Type>
TILEWEFT_DEVICE void consume_pieces(const W4Params& params, int warp, const auto& multiply, const auto& add_splits) {
  ptx::wait_for_earlier_kernel();
  for (const Piece piece : BlockPosition<Form>::pieces(params.work)) {
    WarpAccumulator<Form.tokens> accumulator{};
    if (piece.begin < piece.end) {
      with_layout(params.weight.weight_tile,
                  [&]<int Runs, bool Zeros>() { multiply.template operator()<Runs, Zeros>(accumulator, piece); });
    }
    if (!add_splits(accumulator) || !add_pieces<Form>(params, accumulator, piece, warp)) continue;
    const ClusterTile cluster_tile = BlockPosition<Form>::cluster_tile(params.work, piece.tile);
    W4Epilogue<Form.tokens>(params.output, params.is_gated, cluster_tile.batch, cluster_tile.row * Form.tokens,
                            cluster_tile.column * Form.outputs + warp * quant::WeightTile::warp_tile_outputs)
        .write(accumulator, params.alpha * weight_unit(Type), params.function);
    ptx::sync_warp();
  }
}

/// For a GPU without clusters.
template <W4Form Form, Half Type>
TILEWEFT_DEVICE void consume_pieces(const W4Params& params, int warp, const auto& multiply) {
  consume_pieces<Form, Type>(params, warp, multiply, [](const auto& /*accumulator*/) { return true; });
}

}  // namespace tileweft::detail::w4a16
