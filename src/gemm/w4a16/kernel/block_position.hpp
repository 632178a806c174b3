#pragma once

#include "gemm/w4a16/params.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {

/// A block's part in the `Work`.
template <W4Form Form>
struct BlockPosition {
  static constexpr bool has_clusters = Form.capabilities().has_clusters;

  TILEWEFT_DEVICE static bool is_paired(const Work& work) { return Form.may_pair() && work.paired; }
  TILEWEFT_DEVICE static bool is_split(const Work& work) { return has_clusters && work.splits.value() > 1; }

  /// Which half of the pair's outputs the block takes. 0 if unpaired.
  TILEWEFT_DEVICE static int side(const Work& work) { return is_paired(work) ? ptx::block_index() & 1 : 0; }
  TILEWEFT_DEVICE static int cluster(const Work& work) {
    if (is_paired(work)) return ptx::block_index() >> 1;
    return has_clusters ? work.splits.divide(ptx::block_index()) : ptx::block_index();
  }
  TILEWEFT_DEVICE static int split(const Work& work) {
    return has_clusters && !is_paired(work) ? ptx::block_index() - cluster(work) * work.splits.value() : 0;
  }

  TILEWEFT_DEVICE static Pieces pieces(const Work& work) { return {work, cluster(work), split(work)}; }

  /// The coordinates of `tile`, with this block's own outputs as the column.
  TILEWEFT_DEVICE static ClusterTile cluster_tile(const Work& work, int tile) {
    ClusterTile cluster_tile = work.order.cluster_tile(tile);
    if (is_paired(work)) cluster_tile.column = 2 * cluster_tile.column + side(work);
    return cluster_tile;
  }
  /// The first of this block's warp tiles, counted through all lines.
  TILEWEFT_DEVICE static unsigned first_warp_tile(const ClusterTile& own) { return own.column * Form.warps(); }
};

}  // namespace tileweft::detail::w4a16
