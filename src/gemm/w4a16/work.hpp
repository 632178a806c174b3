#pragma once

#include "kernels/scheduler/schedule.hpp"

namespace tileweft::detail::w4a16 {

/// A range of one tile's steps along K, which one block computes.
struct Piece {
  int tile;
  int number;  ///< Among the pieces that stream-K cuts the tile into.
  int begin;
  int end;
};

/// The schedule of a launch. Clusters take the tiles as `StreamK` says. A cluster is one of these:
///
/// - One block.
/// - If `paired`, two blocks that multicast x to each other. A tile is then twice as wide, with half of its
///   outputs for each of these *sides*.
/// - Several `splits`, which divide the cluster's steps and add their sums through shared memory. Such a cluster has
///   only one tile or piece.
struct Work {
  TileOrder order;  ///< Its rows are tokens, and its columns outputs.
  int steps;        ///< Steps per tile.
  int clusters;
  bool paired = false;
  Divisor splits = Divisor(1);
  StreamK stream_k = {};

  [[nodiscard]] constexpr int sides() const { return paired ? 2 : 1; }
  [[nodiscard]] constexpr int cluster_blocks() const { return sides() * splits.value(); }
  [[nodiscard]] constexpr int blocks() const { return clusters * cluster_blocks(); }
};

/// The tile scheduler: a range over one block's pieces.
class Pieces {
 public:
  constexpr Pieces(const Work& work, int cluster, int split)
      : work_(work), cursor_(work.stream_k, work.steps, work.clusters, cluster), split_(split) {}

  struct End {};
  [[nodiscard]] constexpr Pieces begin() const { return *this; }
  [[nodiscard]] static constexpr End end() { return {}; }
  constexpr bool operator!=(End /*end*/) const { return cursor_.tile() < work_.order.count(); }
  constexpr void operator++() { cursor_.next_item(); }

  constexpr Piece operator*() const {
    const auto [tile, begin, end] = cursor_.whole_item();
    return {tile, work_.stream_k.piece_steps.divide(begin), begin + work_.splits.divide((end - begin) * split_),
            begin + work_.splits.divide((end - begin) * (split_ + 1))};
  }

 private:
  const Work& work_;
  StreamKCursor cursor_;
  int split_;
};

}  // namespace tileweft::detail::w4a16
