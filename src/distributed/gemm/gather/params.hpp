#pragma once

#include <algorithm>

#include "comm/collectives/sum.hpp"
#include "comm/split.hpp"
#include "distributed/common/transfer_params.hpp"

namespace tileweft::detail::distributed {

/// How the shards of an operand travel. Each rank has a padded copy of the whole, with its own shard in place, and
/// every heap has room for one.
///
///                      send                     receive
///     push             to every other heap      (the heap is the copy)
///     pull             (the heap is the copy)   from every other heap
///     host memory      either of those          to a copy on the GPU, which the loop can read again and again
///
/// A parcel is a chunk of a shard's rows, for the rank that is `distance` below its owner. So no two ranks use the same
/// peer at once. Parcels are numbered as the loop needs them: if rows are split, shard by shard from the next rank's
/// on, and if K is, chunk by chunk.
struct GatherProtocol {
  static constexpr std::string_view kernel = "gather_couriers";

  struct Chunk {
    int batch;
    int distance;
    int row_block;
  };

  TransferParams transfer = {};
  Matrix whole;
  comm::Split<int> split;
  bool splits_k;
  bool pulls;
  int chunk_rows = 1;
  int row_blocks = 0;  ///< In the longest shard. A shorter one's last may be empty.

  /// A shard that is pulled is sent once for all.
  [[nodiscard]] constexpr int distances(Phase phase) const {
    return phase == Phase::send && pulls ? 1 : transfer.call.world.size - 1;
  }

  [[nodiscard]] constexpr Chunk chunk(Phase phase, int number) const {
    const int inner = splits_k ? distances(phase) : row_blocks;
    const int outer = splits_k ? row_blocks : distances(phase);
    const int fast = number % inner;
    const int slow = number / inner % outer;
    return {number / inner / outer, (splits_k ? fast : slow) + 1, splits_k ? slow : fast};
  }

  /// The inverse.
  [[nodiscard]] constexpr int number(Phase phase, Chunk chunk) const {
    const int place = distances(phase) == 1 ? 0 : chunk.distance - 1;
    return chunk.batch * row_blocks * distances(phase) +
           (splits_k ? chunk.row_block * distances(phase) + place : place * row_blocks + chunk.row_block);
  }

  /// What a parcel holds of `owner`'s shard.
  [[nodiscard]] constexpr comm::Rectangle contents(Chunk chunk, int owner) const {
    const int begin = split.begin(owner);
    const int size = split.end(owner) - begin;
    const int first = chunk.row_block * chunk_rows;
    const int rows = std::min(int{chunk_rows}, (splits_k ? static_cast<int>(whole.rows) : size) - first);
    return splits_k ? comm::Rectangle{chunk.batch, first, begin, rows, size}
                    : comm::Rectangle{chunk.batch, begin + first, 0, rows, static_cast<int>(whole.columns)};
  }
};

struct GatherParams {
  static constexpr std::string_view name = "gather_gemm";

  MainloopParams mainloop;
  StoreParams store;
  GatherProtocol protocol;
  bool gathers_a;  ///< Whether the gathered operand is the loop's A or its B.
};

}  // namespace tileweft::detail::distributed
