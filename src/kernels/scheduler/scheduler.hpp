#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/scheduler/tiling.hpp"
#include "runtime/arithmetic.hpp"

namespace tileweft::detail {

/// The part of the result that one cluster computes at a time, by its place in the grid of such cells.
struct ClusterTile {
  int batch;
  int row;
  int column;

  friend bool operator==(const ClusterTile&, const ClusterTile&) = default;
};

/// The order of the cells. Cluster c of C takes numbers c, c + C, c + 2C and so on, so cells that are numbered
/// together run together. The order therefore keeps to panels a few cells wide, which makes the running cells a
/// near square that shares its operands in L2:
///
///                 along ->
///     across   |  0  2  4  6      panel 0
///        |     |  1  3  5  7
///        v     |  8 10 12 14      panel 1
///              |  9 11 13 15
///
/// Each axis may start anywhere and wrap. That is how ranks begin at different shards.
struct TileOrder {
  struct Axis {
    int cluster_tiles;
    int start = 0;

    /// Starts at the first cell, of `side` elements, that begins at or after element `index`.
    constexpr void start_from(int index, int side) {
      start = ceil_div(index, side);
      if (start >= cluster_tiles) start = 0;
    }

    [[nodiscard]] constexpr int tile_at(int position) const {
      return position + start < cluster_tiles ? position + start : position + start - cluster_tiles;
    }
    [[nodiscard]] constexpr int position_of(int cluster_tile) const {
      return cluster_tile >= start ? cluster_tile - start : cluster_tile - start + cluster_tiles;
    }
  };

  int batches;
  Axis across;
  Axis along;
  bool rows_across;  ///< As drawn, or with rows and columns exchanged.
  Divisor swizzle_width = Divisor(1);
  Divisor last_swizzle_width = Divisor(across.cluster_tiles % swizzle_width.value());
  Divisor swizzle_group_size = Divisor(swizzle_width.value() * along.cluster_tiles);
  Divisor batch_tiles = Divisor(across.cluster_tiles * along.cluster_tiles);

  [[nodiscard]] constexpr int count() const { return batches * across.cluster_tiles * along.cluster_tiles; }

  [[nodiscard]] constexpr ClusterTile cluster_tile(int number) const {
    const int batch = batch_tiles.divide(number);
    const int in_batch = number - batch * batch_tiles.value();
    const int swizzle_group_start = swizzle_group_size.divide(in_batch) * swizzle_width.value();
    const int in_swizzle_group = in_batch - swizzle_group_start * along.cluster_tiles;
    const Divisor width =
        swizzle_group_start + swizzle_width.value() <= across.cluster_tiles ? swizzle_width : last_swizzle_width;
    const int position = width.divide(in_swizzle_group);
    const int first = across.tile_at(swizzle_group_start + in_swizzle_group - position * width.value());
    const int second = along.tile_at(position);
    return rows_across ? ClusterTile{batch, first, second} : ClusterTile{batch, second, first};
  }

  /// The inverse of `cluster_tile`.
  [[nodiscard]] constexpr int number(ClusterTile cluster_tile) const {
    const int first = across.position_of(rows_across ? cluster_tile.row : cluster_tile.column);
    const int second = along.position_of(rows_across ? cluster_tile.column : cluster_tile.row);
    const int swizzle_group_start = swizzle_width.divide(first) * swizzle_width.value();
    const int width = std::min(swizzle_width.value(), across.cluster_tiles - swizzle_group_start);
    return (cluster_tile.batch * across.cluster_tiles + swizzle_group_start) * along.cluster_tiles + second * width +
           first - swizzle_group_start;
  }
};

/// One block's piece of work: where its tile starts in the result, and which steps along K it sums.
struct Tile {
  int number;  ///< Of its cell.
  int batch;
  int row;
  int column;
  int columns;
  int k_begin;
  int k_end;
};

/// Renumbers the first clusters of a grid.
struct Deal {
  int count = 0;
  std::array<std::uint8_t, 68> numbers{};

  [[nodiscard]] constexpr int number_of(int cluster) const { return cluster < count ? numbers[cluster] : cluster; }
};

/// All the work of a launch.
struct Schedule {
  Tiling tiling;
  TileOrder order;
  int k_steps;
  Divisor splits = Divisor(tiling.splits);
  /// Cells at the end of the order that are each run as a left and a right half, so that a last wave which would
  /// leave most clusters idle takes half as long.
  int halved_tiles = 0;
  int clusters = 0;  ///< In the grid, unless the pattern has `idle_clusters`.
  Deal deal = {};
  /// The first clusters may each take one item of `long_steps` steps, and leave all other items to the rest.
  int long_items = 0;
  int long_steps = 0;

  [[nodiscard]] constexpr int items() const { return order.count() + halved_tiles; }
  [[nodiscard]] constexpr int blocks() const { return clusters * tiling.cluster_blocks(); }
};

/// Where a block stands in its cluster.
struct ClusterPosition {
  int down;
  int across;
  int split;

  /// `down` and `across` of the tiling are 1, 2 or 4, which spares the kernel's start two divisions.
  constexpr ClusterPosition(const Tiling& tiling, int block_in_cluster)
      : down(block_in_cluster & (tiling.down - 1)),
        across(block_in_cluster >> (tiling.down >> 1) & (tiling.across - 1)),
        split(block_in_cluster >> ((tiling.down >> 1) + (tiling.across >> 1))) {}
};

/// Gives a block its tiles. The grid's clusters take the items in turn.
class Scheduler {
 public:
  constexpr Scheduler(const Schedule& schedule, int cluster, ClusterPosition position)
      : schedule_(schedule), item_(schedule.deal.number_of(cluster)), position_(position) {}

  /// One that gives no tiles.
  [[nodiscard]] constexpr Scheduler idle() const {
    Scheduler ended = *this;
    ended.item_ = schedule_.items();
    return ended;
  }

  struct End {};
  [[nodiscard]] constexpr Scheduler begin() const { return *this; }
  [[nodiscard]] static constexpr End end() { return {}; }
  constexpr bool operator!=(End /*end*/) const { return item_ < schedule_.items(); }
  constexpr void operator++() {
    item_ = item_ < schedule_.long_items ? schedule_.items() : item_ + schedule_.clusters - schedule_.long_items;
  }
  constexpr Tile operator*() const {
    const Tiling& tiling = schedule_.tiling;
    const int whole_tiles = schedule_.order.count() - schedule_.halved_tiles;
    const int half = item_ - whole_tiles;
    const int number = half < 0 ? item_ : whole_tiles + half / 2;
    const int columns = half < 0 ? tiling.columns : tiling.columns / 2;
    const ClusterTile cluster_tile = schedule_.order.cluster_tile(number);
    const int steps = item_ < schedule_.long_items ? schedule_.long_steps : schedule_.k_steps;
    return {.number = number,
            .batch = cluster_tile.batch,
            .row = cluster_tile.row * tiling.cluster_rows() + position_.down * tiling.rows,
            .column = cluster_tile.column * tiling.cluster_columns() +
                      (position_.across + (half < 0 ? 0 : half % 2)) * columns,
            .columns = columns,
            .k_begin = schedule_.splits.divide(steps * position_.split),
            .k_end = schedule_.splits.divide(steps * (position_.split + 1))};
  }

 private:
  const Schedule& schedule_;
  int item_;
  ClusterPosition position_;
};

}  // namespace tileweft::detail
