#pragma once

#include "gemm/w4a16/params.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {

/// A block's part in the `Work`.
template <W4Form Form>
struct BlockPosition {
  int block;  ///< The block's index in the `Work`. Both blocks of a pair have the same index.
  int side;   ///< The block's position in its cluster, which picks one of the tile's two lines. 0 if unpaired.

  TILEWEFT_DEVICE static bool is_paired(const Work& work) { return Form.may_pair() && work.paired; }

  TILEWEFT_DEVICE explicit BlockPosition(const Work& work)
      : block(ptx::block_index() >> (is_paired(work) ? 1 : 0)), side(ptx::block_index() & (is_paired(work) ? 1 : 0)) {}

  TILEWEFT_DEVICE static Pieces pieces(const Work& work) { return {work, BlockPosition(work).block}; }

  /// The coordinates of `tile`, with this block's own line of weight tiles as the column.
  TILEWEFT_DEVICE static ClusterTile cluster_tile(const Work& work, int tile) {
    ClusterTile cluster_tile = work.order.cluster_tile(tile);
    if (is_paired(work)) cluster_tile.column = 2 * cluster_tile.column + BlockPosition(work).side;
    return cluster_tile;
  }
};

}  // namespace tileweft::detail::w4a16
