#pragma once

#include "kernels/scheduler/schedule.hpp"

namespace tileweft::detail::w4a16 {

/// A range of one tile's steps along K, which one block computes.
struct Piece {
  int tile;
  int begin;
  int end;
};

/// The schedule of a launch, a hybrid stream-K. The tiles that would not fill a wave are *shared*: they come first, and
/// their steps are divided evenly between blocks. The other tiles are each computed whole by one block.
///
///     tiles     |    0    |    1    |    2    |     then 3 4 5 6, 7 8 9 10 and so on, whole
///     blocks    |  0   |   1  |   2   |   3   |
///
/// So a shared tile is reduced while the weights of the next tile are streaming in.
///
/// If `paired`, a tile is two lines of weight tiles wide, and each "block" here is a cluster of two, its *sides*, which
/// multicast x to each other.
struct Work {
  TileOrder order;  ///< Its rows are tokens, and its columns outputs.
  int steps;        ///< Steps per tile.
  int blocks;
  int shared_tiles = 0;
  int sharers = 0;  ///< The first blocks, which take the shared tiles: at least one per tile, and at most one per step.
  bool paired = false;
  Divisor by_steps = Divisor(steps);
  Divisor by_sharers = Divisor(sharers);
  Divisor by_shared_steps = Divisor(shared_tiles * steps);

  [[nodiscard]] constexpr int sides() const { return paired ? 2 : 1; }

  /// A block's first shared step. The steps are numbered through all the shared tiles.
  [[nodiscard]] constexpr int first_step_of(int block) const {
    return by_sharers.divide(std::min(block, sharers) * shared_tiles * steps);
  }
  /// A sharer has a piece of one tile, or of two.
  [[nodiscard]] constexpr int first_tile_of(int block) const { return by_steps.divide(first_step_of(block)); }
  [[nodiscard]] constexpr int last_tile_of(int block) const { return by_steps.divide(first_step_of(block + 1) - 1); }

  struct Blocks {
    int first;
    int count;
  };
  [[nodiscard]] constexpr Blocks blocks_of(int shared_tile) const {
    const int first = by_shared_steps.divide((shared_tile * steps + 1) * sharers - 1);
    return {first, by_shared_steps.divide((shared_tile + 1) * steps * sharers - 1) - first + 1};
  }

  /// The pieces that the workspace has room for. A block's piece of a shared tile has the index `block + tile`.
  [[nodiscard]] constexpr int shared_pieces() const { return sharers + shared_tiles; }
};

/// The tile scheduler: a range over one block's pieces.
class Pieces {
 public:
  constexpr Pieces(const Work& work, int block)
      : work_(work),
        next_(work.first_step_of(block)),
        end_(work.first_step_of(block + 1)),
        tile_(work.shared_tiles + block) {}

  struct End {};
  [[nodiscard]] constexpr Pieces begin() const { return *this; }
  [[nodiscard]] static constexpr End end() { return {}; }
  constexpr bool operator!=(End /*end*/) const { return next_ < end_ || tile_ < work_.order.count(); }

  constexpr void operator++() {
    if (next_ < end_) {
      next_ = (work_.by_steps.divide(next_) + 1) * work_.steps;
    } else {
      tile_ += work_.blocks;
    }
  }

  constexpr Piece operator*() const {
    if (next_ >= end_) return {tile_, 0, work_.steps};
    const int tile = work_.by_steps.divide(next_);
    return {tile, next_ - tile * work_.steps, std::min(end_ - tile * work_.steps, work_.steps)};
  }

 private:
  const Work& work_;
  int next_;
  int end_;
  int tile_;
};

}  // namespace tileweft::detail::w4a16
