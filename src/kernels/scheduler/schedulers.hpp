#pragma once

#include "kernels/scheduler/schedule.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/thread.hpp"

// The GEMM kernel's tile schedulers. The host fixes the work in a `Schedule`, and these hand it to the warps.

namespace tileweft::detail {

/// The index of this block's cluster. Without clusters, one block or two neighbours stand in for one.
template <class Shape>
TILEWEFT_DEVICE int cluster_of(const Schedule& schedule) {
  if constexpr (Shape::gpu.has_clusters) {
    return ptx::cluster_index();
  } else {
    return ptx::block_index() >> (schedule.tiling.down >> 1);
  }
}

template <class Shape>
TILEWEFT_DEVICE ClusterPosition position_of(const Schedule& schedule) {
  if constexpr (Shape::gpu.has_clusters) {
    return {schedule.tiling, ptx::block_in_cluster()};
  } else {
    return {schedule.tiling, ptx::block_index() & (schedule.tiling.down - 1)};
  }
}

/// The plain scheduler: all consumer warps work on each of the block's tiles in turn. It serves a persistent grid, and
/// split-K too, where each block has one tile with a part of the K steps. It never halves a tile.
template <class Shape>
struct StaticScheduler {
  static constexpr int teams = 1;
  struct Shared {};

  TILEWEFT_DEVICE static void init(Shared& /*shared*/) {}
  TILEWEFT_DEVICE static TileRange tiles_of(const Schedule& schedule) {
    return {schedule, cluster_of<Shape>(schedule), position_of<Shape>(schedule), 0};
  }

  TILEWEFT_DEVICE StaticScheduler(Shared& /*shared*/, int /*team*/) {}

  TILEWEFT_DEVICE static void dispatch(const Tile& tile, const auto& compute, const auto& /*skip*/) {
    compute.template operator()<Shape::columns>(tile);
  }
  TILEWEFT_DEVICE static void wait_for_turn() {}
  TILEWEFT_DEVICE static void end_turn() {}
};

/// Also runs the half tiles that may end a schedule of wide tiles (`Schedule::halved_tiles`).
template <class Shape>
struct HalvingScheduler : StaticScheduler<Shape> {
  using StaticScheduler<Shape>::StaticScheduler;
  static constexpr bool is_wide = Shape::columns == wide_tiling.columns;

  TILEWEFT_DEVICE static TileRange tiles_of(const Schedule& schedule) {
    return {schedule, cluster_of<Shape>(schedule), position_of<Shape>(schedule), is_wide ? schedule.halved_tiles : 0};
  }
  TILEWEFT_DEVICE static void dispatch(const Tile& tile, const auto& compute, const auto& /*skip*/) {
    if constexpr (is_wide) {
      if (tile.columns < Shape::columns) return compute.template operator()<Shape::columns / 2>(tile);
    }
    compute.template operator()<Shape::columns>(tile);
  }
};

/// Shares out the tiles of a partial wave along K, and cuts long sums into runs. It needs a `StreamKEpilogue`.
template <class Shape>
struct StreamKScheduler : StaticScheduler<Shape> {
  using StaticScheduler<Shape>::StaticScheduler;

  TILEWEFT_DEVICE static StreamKRange tiles_of(const Schedule& schedule) {
    return {schedule, cluster_of<Shape>(schedule), position_of<Shape>(schedule)};
  }
};

/// Two teams of one warpgroup take alternate tiles, so that one team multiplies while the other runs its epilogue.
template <class Shape>
class PingPongScheduler {
 public:
  static constexpr int teams = 2;
  /// Team i waits on barrier i for the tensor cores.
  using Shared = std::array<Mbarrier, teams>;

  TILEWEFT_DEVICE static void init(Shared& turns) {
    for (Mbarrier& turn : turns) ptx::init(turn, warps_per_warpgroup);
  }
  TILEWEFT_DEVICE static TileRange tiles_of(const Schedule& schedule) {
    return StaticScheduler<Shape>::tiles_of(schedule);
  }

  TILEWEFT_DEVICE PingPongScheduler(Shared& turns, int team) : turns_(turns), team_(team) {}

  TILEWEFT_DEVICE void dispatch(const Tile& tile, const auto& compute, const auto& skip) {
    if (count_ % teams != team_) {
      skip(tile);
    } else {
      compute.template operator()<Shape::columns>(tile);
    }
    ++count_;
  }
  /// Team 0 does not wait for its first tile.
  TILEWEFT_DEVICE void wait_for_turn() const { ptx::wait(turns_[team_], (count_ / 2 + 1 - team_) % 2); }
  TILEWEFT_DEVICE void end_turn() const {
    if (ptx::elect_one()) ptx::arrive(turns_[1 - team_]);
  }

 private:
  Shared& turns_;
  int team_;
  int count_ = 0;  ///< The block's tiles so far, of both teams.
};

}  // namespace tileweft::detail
