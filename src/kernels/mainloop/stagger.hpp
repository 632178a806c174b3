#pragma once

#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {

/// Staggers the end of a tile that several warpgroups share. The last warpgroup holds back its final `Lag` K steps
/// until the first has issued all of its own. One warpgroup can keep the tensor cores busy, so the tile ends no later,
/// and the first warpgroup's epilogue runs during those steps. That saves up to a microsecond on a wide tile.
///
///     first warpgroup   5 . 6 . 7 8 9 epilogue
///     last warpgroup    . 5 . 6 . . . 7 8 9 epilogue
///
/// The first warpgroup can finish only if the ring holds all the held steps. A `Lag` of 0 does nothing.
template <int Warpgroups, int Lag>
class Stagger {
 public:
  /// For a consumer warp and one tile. `applies` only if the tile has more steps than the ring has stages. Otherwise
  /// the first warpgroup could arrive on the barrier for two tiles at once.
  TILEWEFT_DEVICE Stagger(bool applies, int warp)
      : warpgroup_(Warpgroups > 1 && Lag > 0 && applies ? warp / warps_per_warpgroup : -1) {}

  /// `left` counts this step too.
  TILEWEFT_DEVICE void before_step(int left) const {
    if (left == Lag && warpgroup_ == Warpgroups - 1) ptx::sync_named(barrier, threads);
  }
  TILEWEFT_DEVICE void after_last_step() const {
    if (warpgroup_ == 0) ptx::arrive_named(barrier, threads);
  }

 private:
  static constexpr int barrier = 3;
  static constexpr int threads = 2 * warps_per_warpgroup * warp_size;

  int warpgroup_;  ///< Or -1 if the tile is not staggered.
};

}  // namespace tileweft::detail
