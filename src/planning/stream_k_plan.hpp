#pragma once

#include <vector>

#include "kernels/scheduler/stream_k.hpp"

namespace tileweft::detail {

/// The most elements of K that one accumulator may sum: see `StreamK::run_steps`.
inline constexpr int longest_run = 1 << 16;

/// How to cut the tiles of a partial wave along K.
struct KCut {
  int long_pieces = 0;  ///< Of each tile. With 0, tiles stay whole.
  bool has_short_piece = false;

  friend bool operator==(const KCut&, const KCut&) = default;
};

/// Tiles that would leave some clusters idle.
struct PartialWave {
  int tiles;
  int steps;  ///< Of each tile.
  int clusters;
  int store_steps;  ///< The time to store a piece, in steps.
};

/// The cuts worth trying. The first leaves the tiles whole.
std::vector<KCut> k_cuts(const PartialWave& wave);

/// `cut` must be one of the wave's `k_cuts`.
StreamK plan_stream_k(KCut cut, const PartialWave& wave);

}  // namespace tileweft::detail
