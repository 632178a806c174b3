#pragma once

#include "comm/collectives/sum.hpp"
#include "comm/split.hpp"
#include "distributed/common/transfer_params.hpp"

namespace tileweft::detail::distributed {

/// The protocol of a GEMM whose output goes to other ranks: reduce-scatter, all-reduce and all-scatter. Each rank's
/// local product is its *term*, and is stored once, padded. A term is either *pushed* into a *slot* in the heap of each
/// rank that needs it, or stays in its own rank's heap, from which the others *pull* it.
///
/// A fused reduce-scatter pushes (but by default pulls if the heaps are in host memory). For each tile of rank r:
///
///     rank r                                          the rank that owns the tile's rows
///     consumers: compute, store the tile  ---data-->  heap: | slot 0 | ... | slot r | ... | slot P-1 |
///     a spare warp: report the tile       --signal->  communication warp: wait for all P ranks' reports, then
///                                                     sum the slots in rank order, and write the output
///
/// A fused all-reduce pulls. The epilogue stores each tile in its own rank's heap, and the tile is reported to all
/// ranks. Once all P ranks have reported it, each rank's communication warps do this:
///
///                 receive phase                                            collect phase
///     one shot    sum the P terms into the output                          none
///     two shot    sum 1/P of the rows into the output, store those sums    wait for the peers' reports, and copy
///                 over this rank's term too, and report them               their sums into the output
///
/// An atomic all-reduce adds each tile to a zeroed total in every heap, and its receive phase copies that total to the
/// output. An all-scatter sums nothing: its receive phase copies each rank's term to that rank's columns.
///
/// A chunk is some rows of one tile, and all ranks number the chunks alike. There is a send phase only if the epilogue
/// does not store a tile where it will be read: when the term starts in workspace because the heaps are in host memory,
/// or when a strategy leaves the pushing to communication warps.
struct ScatterProtocol {
  static constexpr std::string_view kernel = "scatter_communication";

  /// What the receive phase does with the terms.
  enum class Task : std::uint8_t {
    sum_shard,   ///< Reduce-scatter: sums the rows that this rank owns.
    sum_part,    ///< Two-shot all-reduce: sums a part of each chunk, for the other ranks to collect.
    sum_all,     ///< One-shot all-reduce: sums all of each chunk.
    copy_total,  ///< Atomic all-reduce: copies the total to which all ranks have added.
    join,        ///< All-scatter: copies each term to its columns of the output.
  };

  TransferParams transfer = {};
  Task task;
  bool pushes = false;
  int rows;
  comm::Split<int> split;  ///< How the ranks divide the rows (`sum_shard`) or the columns (`join`).

  Matrix slot = {};             ///< The layout of a term, at the start of this rank's heap.
  std::int64_t slot_bytes = 0;  ///< The distance between the slots of pushed terms.
  std::byte* own = nullptr;     ///< This rank's term.
  Output output;
  bool lanes_go_down = false;  ///< Whether the output is column-major.
  bool sums_plainly = false;   ///< Whether the output has aligned rows of the terms' 16-bit type, and no addends.

  /// Numbers the chunks, as if each were a cluster tile.
  TileOrder chunks = {};
  int chunk_rows = 0;  ///< A power of two, at most the rows of a tile.
  int tile_columns = wide_tiling.columns;
  TileOrder cluster_tiles = {};
  int clusters = 0;  ///< Clusters that compute. It is 0 if the terms are complete before communication starts.

  /// Whether each row of a term is pushed only to the rank that owns it. A slot then holds one shard.
  [[nodiscard]] constexpr bool pushes_to_owners() const { return pushes && task == Task::sum_shard; }

  /// The order in which `rank` computes its cluster tiles. All ranks walk the same swizzle groups of columns, so one
  /// group travels while the next is computed. A rank that pushes to owners starts each group just after its own rows
  /// and ends on them, so that the ranks seldom send to the same peer at once.
  [[nodiscard]] constexpr TileOrder tile_order_of(int rank) const {
    TileOrder order = cluster_tiles;
    if (pushes_to_owners()) order.along.start_from(split.end(rank), wide_cluster_side);
    return order;
  }

  /// Where this rank reads the term of `rank`.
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

  /// The part of a chunk's `area` that `rank` sums, or for `join` has computed. It may be empty.
  [[nodiscard]] constexpr comm::Rectangle share_of(int rank, int chunk, comm::Rectangle area) const {
    if (task == Task::sum_shard) {
      const int end = area.row + area.rows;
      const int first = std::min(std::max(area.row, split.begin(rank)), int{end});
      area.rows = std::max(std::min(int{end}, split.end(rank)) - first, 0);
      area.row = first;
    } else if (task == Task::sum_part) {
      // The parts rotate from chunk to chunk, so that every rank has work even if a chunk has few rows.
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
  /// A narrower tile for K-major 16-bit operands, used where it wastes fewer columns.
  static constexpr int narrow_columns = 192;

  /// Where the epilogue stores a tile: in this rank's term, in the slot on each row's owner, in a slot on every rank,
  /// or by atomic adds to every rank's total.
  enum class Destination : std::uint8_t { keeps, pushes_to_owners, pushes_to_all, adds_to_all };

  MainloopParams mainloop;
  float alpha;
  Output term;  ///< Lies at `protocol.own`. It has the addends that are applied before the transfer, if any.
  Destination destination;
  ScatterProtocol protocol;
};

}  // namespace tileweft::detail::distributed
