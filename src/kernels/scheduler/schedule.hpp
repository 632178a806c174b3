#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/scheduler/stream_k.hpp"
#include "kernels/scheduler/tiling.hpp"
#include "runtime/arithmetic.hpp"

namespace tileweft::detail {

/// A *cluster tile* is the part of the result that one cluster computes at a time: one tile for each of its blocks,
/// unless they split K. `row` and `column` count cluster tiles.
struct ClusterTile {
  int batch;
  int row;
  int column;

  friend bool operator==(const ClusterTile&, const ClusterTile&) = default;
};

/// The rasterisation order of the cluster tiles. Cluster c of C takes numbers c, c + C, c + 2C and so on, so tiles with
/// close numbers run at the same time. The order therefore walks *swizzle groups* a few cluster tiles wide, so that the
/// running tiles cover a near square and share their operands in L2. With a `swizzle_width` of 2:
///
///                 along ->
///     banded   |  0  2  4  6      swizzle group 0
///        |     |  1  3  5  7
///        v     |  8 10 12 14      swizzle group 1
///              |  9 11 13 15
///
/// Each axis may start at any cluster tile and wrap around, which lets each rank begin at a different shard.
struct TileOrder {
  struct Axis {
    int cluster_tiles;
    int start = 0;

    /// Starts at the first cluster tile, of `side` elements, that begins at or after element `index`.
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
  Axis banded;  ///< The axis that is cut into swizzle groups.
  Axis along;
  bool bands_of_rows;  ///< Whether `banded` counts rows, as drawn. Otherwise it counts columns.
  Divisor swizzle_width = Divisor(1);
  Divisor last_swizzle_width = Divisor(banded.cluster_tiles % swizzle_width.value());
  Divisor swizzle_group_size = Divisor(swizzle_width.value() * along.cluster_tiles);
  Divisor batch_tiles = Divisor(banded.cluster_tiles * along.cluster_tiles);

  [[nodiscard]] constexpr int count() const { return batches * banded.cluster_tiles * along.cluster_tiles; }

  [[nodiscard]] constexpr ClusterTile cluster_tile(int number) const {
    const int batch = batch_tiles.divide(number);
    const int in_batch = number - batch * batch_tiles.value();
    const int swizzle_group_start = swizzle_group_size.divide(in_batch) * swizzle_width.value();
    const int in_swizzle_group = in_batch - swizzle_group_start * along.cluster_tiles;
    const Divisor width =
        swizzle_group_start + swizzle_width.value() <= banded.cluster_tiles ? swizzle_width : last_swizzle_width;
    const int position = width.divide(in_swizzle_group);
    const int first = banded.tile_at(swizzle_group_start + in_swizzle_group - position * width.value());
    const int second = along.tile_at(position);
    return bands_of_rows ? ClusterTile{batch, first, second} : ClusterTile{batch, second, first};
  }

  /// The inverse of `cluster_tile`.
  [[nodiscard]] constexpr int number(ClusterTile cluster_tile) const {
    const int first = banded.position_of(bands_of_rows ? cluster_tile.row : cluster_tile.column);
    const int second = along.position_of(bands_of_rows ? cluster_tile.column : cluster_tile.row);
    const int swizzle_group_start = swizzle_width.divide(first) * swizzle_width.value();
    const int width = std::min(swizzle_width.value(), banded.cluster_tiles - swizzle_group_start);
    return (cluster_tile.batch * banded.cluster_tiles + swizzle_group_start) * along.cluster_tiles + second * width +
           first - swizzle_group_start;
  }
};

/// One block's unit of work: where its tile starts in the result, in elements, and its range of K steps.
struct Tile {
  int number;  ///< The number of its cluster tile in the `TileOrder`.
  int batch;
  int row;
  int column;
  int columns;
  int k_begin;
  int k_end;

  [[nodiscard]] constexpr int steps() const { return k_end - k_begin; }
};

/// A permutation of the first `count` clusters of a grid. It gives neighbouring tiles to clusters that the GPU places
/// together (see `planning/placement.hpp`).
struct ClusterPermutation {
  int count = 0;
  std::array<std::uint8_t, 68> numbers{};

  [[nodiscard]] constexpr int number_of(int cluster) const { return cluster < count ? numbers[cluster] : cluster; }
};

/// All the work of a launch, as a list of *items*. An item is a cluster tile, or half of one.
struct Schedule {
  Tiling tiling;
  TileOrder order;
  int k_steps;
  Divisor splits = Divisor(tiling.splits);
  /// How many cluster tiles at the end of the order are each run as two items, a left and a right half, so that a last
  /// wave which would leave most clusters idle takes half as long.
  int halved_tiles = 0;
  int clusters = 0;       ///< Clusters that take items. The grid may have others, which only communicate.
  bool staggers = false;  ///< See `Stagger`.
  ClusterPermutation permutation = {};
  /// The first `long_items` clusters each take a single item of `long_steps` K steps, and leave all other items to the
  /// remaining clusters. The weight gradient balances its split of K in this way.
  int long_items = 0;
  int long_steps = 0;
  StreamK stream_k = {};  ///< Read only by `StreamKRange`.

  [[nodiscard]] constexpr int items() const { return order.count() + halved_tiles; }
  [[nodiscard]] constexpr int blocks() const { return clusters * tiling.cluster_blocks(); }
};

/// A block's position in its cluster, along each axis of the `Tiling`.
struct ClusterPosition {
  int down;
  int across;
  int split;

  /// The tiling's `down` and `across` are 1, 2 or 4, so shifts replace two divisions in the kernel's prologue.
  constexpr ClusterPosition(const Tiling& tiling, int block_in_cluster)
      : down(block_in_cluster & (tiling.down - 1)),
        across(block_in_cluster >> (tiling.down >> 1) & (tiling.across - 1)),
        split(block_in_cluster >> ((tiling.down >> 1) + (tiling.across >> 1))) {}
};

/// The part of cluster tile `number` that the block at `position` computes, over all of K.
constexpr Tile tile_of(const Schedule& schedule, int number, ClusterPosition position) {
  const Tiling& tiling = schedule.tiling;
  const ClusterTile cluster_tile = schedule.order.cluster_tile(number);
  return {.number = number,
          .batch = cluster_tile.batch,
          .row = cluster_tile.row * tiling.cluster_rows() + position.down * tiling.rows,
          .column = cluster_tile.column * tiling.cluster_columns() + position.across * tiling.columns,
          .columns = tiling.columns,
          .k_begin = 0,
          .k_end = schedule.k_steps};
}

/// One block's tiles. The clusters take the items round-robin, so every warp can work out the same sequence by itself,
/// without communication.
class TileRange {
 public:
  /// `halved_tiles` is the schedule's, or 0 for a kernel that runs only whole tiles.
  constexpr TileRange(const Schedule& schedule, int cluster, ClusterPosition position, int halved_tiles)
      : schedule_(schedule),
        halved_tiles_(halved_tiles),
        item_(schedule.permutation.number_of(cluster)),
        position_(position) {}

  /// A range of no tiles.
  [[nodiscard]] constexpr TileRange idle() const {
    TileRange ended = *this;
    ended.item_ = items();
    return ended;
  }

  struct End {};
  [[nodiscard]] constexpr TileRange begin() const { return *this; }
  [[nodiscard]] static constexpr End end() { return {}; }
  constexpr bool operator!=(End /*end*/) const { return item_ < items(); }
  constexpr void operator++() {
    item_ = item_ < schedule_.long_items ? items() : item_ + schedule_.clusters - schedule_.long_items;
  }
  constexpr Tile operator*() const {
    const Tiling& tiling = schedule_.tiling;
    const int whole_tiles = schedule_.order.count() - halved_tiles_;
    // The index among the half tiles, or negative for a whole tile.
    const int half = halved_tiles_ > 0 ? item_ - whole_tiles : -1;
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
  [[nodiscard]] constexpr int items() const { return schedule_.order.count() + halved_tiles_; }

  const Schedule& schedule_;
  int halved_tiles_;
  int item_;
  ClusterPosition position_;
};

/// One block's tiles under the schedule's `StreamK`. It gives a `Tile` for each run.
class StreamKRange {
 public:
  constexpr StreamKRange(const Schedule& schedule, int cluster, ClusterPosition position)
      : schedule_(schedule),
        cursor_(schedule.stream_k, schedule.k_steps, schedule.clusters, schedule.permutation.number_of(cluster)),
        position_(position) {}

  [[nodiscard]] constexpr StreamKRange begin() const { return *this; }
  [[nodiscard]] static constexpr TileRange::End end() { return {}; }
  constexpr bool operator!=(TileRange::End /*end*/) const { return cursor_.tile() < schedule_.order.count(); }
  constexpr void operator++() { cursor_.advance(); }
  constexpr Tile operator*() const {
    const StreamKCursor::Run run = cursor_.run();
    Tile tile = tile_of(schedule_, run.tile, position_);
    tile.k_begin = run.k_begin;
    tile.k_end = run.k_end;
    return tile;
  }

 private:
  const Schedule& schedule_;
  StreamKCursor cursor_;
  ClusterPosition position_;
};

}  // namespace tileweft::detail
