#pragma once

#include "gemm/grouped/params.hpp"
#include "kernels/scheduler/schedulers.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

// The static tile schedulers for groups whose sizes are on the device. Blocks take the tiles round-robin.

namespace tileweft::detail::grouped {

/// Its `batch` is its group.
struct GroupTile : Tile {
  GroupRows rows;  ///< Those of the left operand that the tile reads.
  int multiplied_rows = 0;
};

/// Warp-wide: takes the next number from a counter.
TILEWEFT_DEVICE int draw(int& counter) {
  return ptx::broadcast(ptx::lane_index() == 0 ? ptx::increment_relaxed(counter) : 0, 0);
}

struct alignas(16) Span {
  int group = 0;
  int row = 0;
  int end = 0;  ///< That of its group.
  int column = 0;

  [[nodiscard]] constexpr bool is_empty() const { return row == end; }
};

/// The spans of a band are numbered down its rows first.
TILEWEFT_DEVICE Span span_of(const RowSchedule& schedule, int number) {
  const GroupList& list = schedule.list;
  const int rows = list.tile_rows.value();
  const Band band = list.bands[schedule.spans_across.divide(number)];
  const int in_band = number - band.first_tile * schedule.spans_across.value();
  const int height = std::min(list.tile_rows.divide(band.end - band.row + rows - 1), list.band_tiles);
  const int across = height == 1 ? in_band : in_band / height;
  return {band.group, band.row + (in_band - across * height) * rows, band.end, across * schedule.span_columns};
}

TILEWEFT_DEVICE int end_column(const RowSchedule& schedule, Span span) {
  return span.column + std::min(schedule.span_columns, schedule.columns - span.column);
}

TILEWEFT_DEVICE GroupTile first_tile(const RowSchedule& schedule, Span span) {
  const Tiling& tiling = schedule.tiling;
  return {{.number = 0,
           .batch = span.group,
           .row = span.row,
           .column = span.column,
           .columns = tiling.columns,
           .k_begin = 0,
           .k_end = span.group < 0 ? 0 : schedule.k_steps},
          {span.row, std::min(span.end, span.row + tiling.rows)},
          schedule.skips ? span.end - span.row : tiling.rows};
}

/// One block's tiles under a `RowSchedule` whose spans have one tile. It serves the portable kernel, in which no warp
/// could run ahead to draw them.
class RowTileRange {
 public:
  TILEWEFT_DEVICE explicit RowTileRange(const RowSchedule& schedule)
      : schedule_(schedule), number_(ptx::block_index() - schedule.fetching_blocks) {
    ptx::wait_for_earlier_kernel();
    if (number_ >= 0) count_ = schedule.list.counters->row_tiles * schedule.spans_across.value();
  }

  [[nodiscard]] TILEWEFT_DEVICE RowTileRange begin() const { return *this; }
  [[nodiscard]] static constexpr TileRange::End end() { return {}; }
  TILEWEFT_DEVICE bool operator!=(TileRange::End /*end*/) const { return number_ < count_; }
  TILEWEFT_DEVICE void operator++() { number_ += ptx::block_count() - schedule_.fetching_blocks; }
  TILEWEFT_DEVICE GroupTile operator*() const { return first_tile(schedule_, span_of(schedule_, number_)); }

 private:
  const RowSchedule& schedule_;
  int number_;
  int count_ = number_;
};

template <class Shape>
struct RowScheduler : StaticScheduler<Shape> {
  using StaticScheduler<Shape>::StaticScheduler;

  TILEWEFT_DEVICE static RowTileRange tiles_of(const RowSchedule& schedule) { return RowTileRange(schedule); }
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
