#pragma once

#include "comm/collectives/sum.hpp"
#include "comm/split.hpp"
#include "distributed/common/transfer_params.hpp"

namespace tileweft::detail::distributed {

/// How the ranks' products travel. Each is stored once, as a padded *term*. Terms are pushed into a slot of each heap
/// that needs them, or else lie in their maker's heap until they are pulled.
///
/// A parcel is some rows of one tile, and all ranks number theirs alike. Couriers `send` it if the epilogue has not
/// stored it where it is read. They `receive` it by summing or copying it into the output, and what another rank has
/// summed they `collect`.
struct ScatterProtocol {
  static constexpr std::string_view kernel = "scatter_couriers";

  /// What a rank does with the terms.
  enum class Task : std::uint8_t {
    sum_shard,   ///< Its own rows, for a reduce-scatter.
    sum_part,    ///< A part of each parcel, which it writes back over its term for the others to collect.
    sum_all,     ///< For an all-reduce in one shot.
    copy_total,  ///< There is one, to which all ranks have added.
    join,        ///< They are the output's columns.
  };

  TransferParams transfer = {};
  Task task;
  bool pushes = false;
  int rows;
  comm::Split<int> split;  ///< Of the rows for `sum_shard`, and of the columns for `join`.

  Matrix slot = {};             ///< The layout of a term, at the start of this rank's heap.
  std::int64_t slot_bytes = 0;  ///< From one rank's pushed term to the next.
  std::byte* own = nullptr;     ///< This rank's term.
  Output output;
  bool lanes_go_down = false;  ///< Whether that is column-major.
  bool sums_plainly = false;   ///< Whether it has aligned rows of the terms' 16-bit type, and no addends.

  TileOrder chunks = {};
  int chunk_rows = 0;  ///< A power of two, up to a tile's.
  int tile_columns = wide_tiling.columns;
  TileOrder cluster_tiles = {};
  int clusters = 0;  ///< That compute. It is 0 if the products are complete before the couriers start.

  /// Whether a term's rows go each to its owner alone. A slot then holds one shard.
  [[nodiscard]] constexpr bool pushes_to_owners() const { return pushes && task == Task::sum_shard; }

  /// The order in which `rank` computes its cells. To push to owners, it starts each panel just after its own rows and
  /// ends on them, so that no two ranks send to the same peer at once.
  [[nodiscard]] constexpr TileOrder tile_order_of(int rank) const {
    TileOrder order = cluster_tiles;
    if (pushes_to_owners()) order.along.start_from(split.end(rank), wide_cluster_side);
    return order;
  }

  [[nodiscard]] constexpr std::byte* term_of(int rank) const {
    if (rank == transfer.call.world.rank) return own;
    return pushes ? slot.data + rank * slot_bytes : transfer.heap_of(rank);
  }

  [[nodiscard]] constexpr comm::Rectangle contents(int chunk) const {
    const ClusterTile cluster_tile = chunks.cluster_tile(chunk);
    const int row = cluster_tile.row * chunk_rows;
    const int column = cluster_tile.column * tile_columns;
    return {cluster_tile.batch, row, column, std::min(int{chunk_rows}, rows - row),
            std::min(int{tile_columns}, static_cast<int>(slot.columns) - column)};
  }

  /// What `rank` sums of a parcel with those contents, or has computed of it. That may be nothing.
  [[nodiscard]] constexpr comm::Rectangle share_of(int rank, int chunk, comm::Rectangle area) const {
    if (task == Task::sum_shard) {
      const int end = area.row + area.rows;
      const int first = std::min(std::max(area.row, split.begin(rank)), int{end});
      area.rows = std::max(std::min(int{end}, split.end(rank)) - first, 0);
      area.row = first;
    } else if (task == Task::sum_part) {
      // The parts go round, so that every rank has work even if a parcel has few rows.
      const int ranks = transfer.call.world.size;
      const Range part = comm::Split(area.rows, ranks).range((rank + chunk) % ranks);
      area.row += static_cast<int>(part.begin);
      area.rows = static_cast<int>(part.size());
    } else if (task == Task::join) {
      area.columns = std::min(area.columns, split.end(rank) - split.begin(rank) - area.column);
    }
    return area;
  }
};

struct ScatterParams {
  static constexpr std::string_view name = "scatter_gemm";
  /// For K-major 16-bit operands, where it wastes fewer columns.
  static constexpr int narrow_columns = 192;

  /// Where the epilogue stores a tile.
  enum class Destination : std::uint8_t { keeps, pushes_to_owners, pushes_to_all, adds_to_all };

  MainloopParams mainloop;
  float alpha;
  Output term;  ///< At the route's `own`, with any addends that come before the journey.
  Destination destination;
  ScatterProtocol protocol;
};

}  // namespace tileweft::detail::distributed
