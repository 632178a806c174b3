#pragma once

#include "gemm/grouped/params.hpp"
#include "kernels/scheduler/schedulers.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

// The tile schedulers for groups whose sizes are on the device. Blocks take the tiles round-robin.

namespace tileweft::detail::grouped {

/// Its `batch` is its group.
struct GroupTile : Tile {
  GroupRows rows;  ///< Those of the left operand that the tile reads.
  int multiplied_rows = 0;
};

/// One block's tiles under a `RowSchedule`. The tiles of a band are numbered down its rows first.
class RowTileRange {
 public:
  TILEWEFT_DEVICE explicit RowTileRange(const RowSchedule& schedule)
      : schedule_(schedule), number_(ptx::block_index() - schedule.fetching_blocks) {
    ptx::wait_for_earlier_kernel();
    count_ = *schedule.list.row_tiles * schedule.column_tiles.value();
  }

  [[nodiscard]] TILEWEFT_DEVICE RowTileRange begin() const { return *this; }
  [[nodiscard]] static constexpr TileRange::End end() { return {}; }
  TILEWEFT_DEVICE bool operator!=(TileRange::End /*end*/) const { return number_ < count_; }
  TILEWEFT_DEVICE void operator++() { number_ += ptx::block_count() - schedule_.fetching_blocks; }

  TILEWEFT_DEVICE GroupTile operator*() const {
    if (number_ >= count_) return {};
    const Tiling& tiling = schedule_.tiling;
    const Band band = schedule_.list.bands[schedule_.column_tiles.divide(number_)];
    const int in_band = number_ - band.first_tile * schedule_.column_tiles.value();
    const int height =
        std::min(schedule_.tile_rows.divide(band.end - band.row + tiling.rows - 1), int{Band::band_tiles});
    const int across = height == 1 ? in_band : in_band / height;
    const int row = band.row + (in_band - across * height) * tiling.rows;
    return {{.number = number_,
             .batch = band.group,
             .row = row,
             .column = across * tiling.columns,
             .columns = tiling.columns,
             .k_begin = 0,
             .k_end = band.group < 0 ? 0 : schedule_.k_steps},
            {row, std::min(band.end, row + tiling.rows)},
            schedule_.skips ? band.end - row : tiling.rows};
  }

 private:
  const RowSchedule& schedule_;
  int number_;
  int count_ = 0;
};

/// A warpgroup may skip a tile whose rows end before its own. The other then has the tensor cores to itself.
template <class Shape>
struct RowScheduler : StaticScheduler<Shape> {
  using StaticScheduler<Shape>::StaticScheduler;

  TILEWEFT_DEVICE static RowTileRange tiles_of(const RowSchedule& schedule) { return RowTileRange(schedule); }

  TILEWEFT_DEVICE static void dispatch(const GroupTile& tile, const auto& compute, const auto& skip) {
    if constexpr (Shape::rows > Hopper::short_rows) {
      // The first warpgroup is the producer's.
      const int first_row = (ptx::thread_index() / (warps_per_warpgroup * warp_size) - 1) * Hopper::short_rows;
      if (ptx::all_lanes(first_row >= tile.multiplied_rows)) return skip(tile);
    }
    compute.template operator()<Shape::columns>(tile);
  }
};

/// One block's tiles under a `DepthSchedule`.
class DepthTileRange {
 public:
  TILEWEFT_DEVICE explicit DepthTileRange(const DepthSchedule& schedule)
      : groups_(schedule.groups), tiles_(schedule, ptx::block_index(), {schedule.tiling, 0}, 0) {
    ptx::wait_for_earlier_kernel();
  }

  [[nodiscard]] TILEWEFT_DEVICE DepthTileRange begin() const { return *this; }
  [[nodiscard]] static constexpr TileRange::End end() { return {}; }
  TILEWEFT_DEVICE bool operator!=(TileRange::End end) const { return tiles_ != end; }
  TILEWEFT_DEVICE void operator++() { ++tiles_; }

  TILEWEFT_DEVICE GroupTile operator*() const {
    GroupTile tile{*tiles_, {}};
    if (tiles_ != end()) tile.rows = groups_[tile.batch];
    tile.k_begin = 0;
    tile.k_end = ceil_div(tile.rows.end - tile.rows.begin, Hopper::depth);
    return tile;
  }

 private:
  const GroupRows* groups_;
  TileRange tiles_;
};

template <class Shape>
struct DepthScheduler : StaticScheduler<Shape> {
  using StaticScheduler<Shape>::StaticScheduler;

  TILEWEFT_DEVICE static DepthTileRange tiles_of(const DepthSchedule& schedule) { return DepthTileRange(schedule); }
  TILEWEFT_DEVICE static void dispatch(const GroupTile& tile, const auto& compute, const auto& /*skip*/) {
    compute.template operator()<Shape::columns>(tile);
  }
};

}  // namespace tileweft::detail::grouped
