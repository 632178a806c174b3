#pragma once

#include <algorithm>

#include "comm/collectives/sum.hpp"
#include "comm/split.hpp"
#include "distributed/common/transfer_params.hpp"

namespace tileweft::detail::distributed {

/// The protocol of an all-gather that feeds a GEMM. Each rank has a padded, full-size *copy* of the gathered operand,
/// which the GEMM loads from. The rank's own shard is put there before the kernel starts. Communication warps fill in
/// the other shards, and the GEMM's loader waits only for the chunks that its next tile reads. For rank 1 of 4:
///
///     copy       filled by                 its tiles are computed
///     shard 0    distance 3                last
///     shard 1    this rank, beforehand     first, with no wait
///     shard 2    distance 1                second
///     shard 3    distance 2                third
///
/// The copy normally lies in the heap, so one phase is enough. If the heaps are in host memory, the copy lies in GPU
/// workspace, because the mainloop reads it many times:
///
///                          send phase               receive phase
///     pull (default)       none                     owner's heap -> own heap
///     push                 own heap -> peer's heap  none
///     pull, host memory    copy -> own heap         owner's heap -> copy
///     push, host memory    copy -> peer's heap      own heap -> copy
///
/// A chunk is a block of a shard's rows, bound for the rank that is `distance` below the shard's owner, modulo the
/// world's size. So no two ranks use the same peer at once. Chunks are numbered in the order in which the mainloop
/// needs them: shard by shard if the rows are split, and row block by row block if K is split.
///
/// Across domains, NCCL has already brought each shard to the ranks of its owner's rail. It is then pulled from the one
/// that is in this domain.
struct GatherProtocol {
  static constexpr std::string_view kernel = "gather_communication";

  struct Chunk {
    int batch;
    int distance;
    int row_block;
  };

  TransferParams transfer = {};
  /// This rank's copy of the gathered operand.
  Matrix whole;
  int rank;  ///< In the whole world, like `ranks`.
  int ranks;
  comm::Split<int> split;
  bool splits_k;
  bool pulls;
  int chunk_rows = 1;
  int row_blocks = 0;  ///< In the longest shard. The last row block of a shorter shard may be empty.

  /// The chunks that each row block makes: one for each peer, but a shard that is pulled is sent only once.
  [[nodiscard]] constexpr int distances(Phase phase) const { return phase == Phase::send && pulls ? 1 : ranks - 1; }

  [[nodiscard]] constexpr Chunk chunk(Phase phase, int number) const {
    const int inner = splits_k ? distances(phase) : row_blocks;
    const int outer = splits_k ? row_blocks : distances(phase);
    const int fast = number % inner;
    const int slow = number / inner % outer;
    return {number / inner / outer, (splits_k ? fast : slow) + 1, splits_k ? slow : fast};
  }

  /// The inverse of `chunk`.
  [[nodiscard]] constexpr int number(Phase phase, Chunk chunk) const {
    const int place = distances(phase) == 1 ? 0 : chunk.distance - 1;
    return chunk.batch * row_blocks * distances(phase) +
           (splits_k ? chunk.row_block * distances(phase) + place : place * row_blocks + chunk.row_block);
  }

  /// The part of `whole` that a chunk of `owner`'s shard covers.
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
  bool gathers_a;  ///< Whether the gathered operand is the mainloop's A, rather than its B.
};

}  // namespace tileweft::detail::distributed
