#pragma once

#include <algorithm>
#include <limits>

#include "runtime/arithmetic.hpp"

namespace tileweft::detail {

/// Stream-K: how the clusters share the cluster tiles that would not fill a wave. Those tiles come first in the order,
/// and each is cut along K into *pieces*. With 4 such tiles and 6 clusters:
///
///     clusters 0-3   | piece 0 of one tile             |  then whole tiles, if there are more
///     clusters 4-5   | piece 1 of a tile | of another  |
///
/// Every tile is cut at the same K, so the clusters move along K together and share their operands in L2. Pieces are
/// numbered `piece * tiles + tile`. The first `long_pieces` each have a cluster to themselves. If clusters are left
/// over, each tile has a short last piece, and those clusters take the short pieces round-robin.
struct StreamK {
  int tiles = 0;
  int pieces = 1;  ///< Of each shared tile.
  int long_pieces = 0;
  Divisor piece_steps = Divisor(1);
  Divisor by_tiles = Divisor(tiles);
  /// Tensor cores round their sums towards zero, so the error of an accumulator grows with every step. A piece or a
  /// whole tile is therefore multiplied in *runs* of at most this many steps, and the runs are added in plain fp32.
  int run_steps = std::numeric_limits<int>::max();

  [[nodiscard]] constexpr int all_pieces() const { return tiles * pieces; }

  /// In the dense GEMM, two pieces are added by the block that ends second. More would keep one SM reading for long, so
  /// they are left to a fix-up kernel, which has all SMs.
  [[nodiscard]] constexpr bool needs_fix_up() const { return pieces > 2; }
  /// How many pieces wait in the workspace.
  [[nodiscard]] constexpr int stored_pieces() const { return needs_fix_up() ? all_pieces() : tiles; }
};

/// One cluster's way through a `StreamK`: its pieces, then its whole tiles, each as one or more runs.
class StreamKCursor {
 public:
  struct Run {
    int tile;
    int k_begin;
    int k_end;
  };

  /// Each tile has `steps` K steps.
  constexpr StreamKCursor(const StreamK& stream_k, int steps, int clusters, int cluster)
      : stream_k_(stream_k),
        steps_(steps),
        clusters_(clusters),
        cluster_(cluster),
        item_(cluster < stream_k.all_pieces() ? cluster : first_whole()) {}

  /// At the end, this is past the last tile.
  [[nodiscard]] constexpr int tile() const { return whole_item().tile; }

  [[nodiscard]] constexpr Run run() const {
    const Run item = whole_item();
    const int begin = item.k_begin + done_;
    return {item.tile, begin, begin + std::min(item.k_end - begin, stream_k_.run_steps)};
  }

  constexpr void advance() {
    const Run item = whole_item();
    if (item.k_end - item.k_begin - done_ > stream_k_.run_steps) {
      done_ += stream_k_.run_steps;
      return;
    }
    done_ = 0;
    next_item();
  }

  /// These two serve a kernel that does not cut its items into runs.
  constexpr void next_item() {
    if (item_ >= stream_k_.all_pieces()) {
      item_ += clusters_;
    } else {
      const int next = item_ + clusters_ - stream_k_.long_pieces;
      item_ = item_ >= stream_k_.long_pieces && next < stream_k_.all_pieces() ? next : first_whole();
    }
  }

  [[nodiscard]] constexpr Run whole_item() const {
    if (item_ >= stream_k_.all_pieces()) return {item_ - stream_k_.all_pieces() + stream_k_.tiles, 0, steps_};
    const int piece = stream_k_.by_tiles.divide(item_);
    const int begin = piece * stream_k_.piece_steps.value();
    return {item_ - piece * stream_k_.tiles, begin, std::min(begin + stream_k_.piece_steps.value(), steps_)};
  }

 private:
  [[nodiscard]] constexpr int first_whole() const { return stream_k_.all_pieces() + cluster_; }

  const StreamK& stream_k_;
  int steps_;
  int clusters_;
  int cluster_;
  int item_;      ///< A piece's number. The whole tiles follow the last piece.
  int done_ = 0;  ///< The steps in the item's earlier runs.
};

}  // namespace tileweft::detail
