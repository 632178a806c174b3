#pragma once

#include <array>

#include "runtime/arithmetic.hpp"
#include "runtime/matrix.hpp"

// Where the groups lie. A first kernel lists them in the workspace, so that a GEMM finds each tile with one load.

namespace tileweft::detail::grouped {

/// Stand for a group in a list. Neither has a weight.
inline constexpr int zero_group = -1;  ///< The rows after the last group.
inline constexpr int nan_group = -2;   ///< All rows, if the groups' ends are invalid.

/// A group's rows. Under invalid ends, both are `nan_group`.
struct alignas(8) GroupRows {
  int begin;
  int end;
};

/// A *row tile* is as many rows of one group as a tile has, or the group's last rows. Up to `band_tiles` of them form a
/// *band*, whose tiles run side by side and share the group's weight in L2. All row tiles of a band have this entry.
struct alignas(16) Band {
  int group;
  int first_tile;  ///< The band's place in the list.
  int row;         ///< Its first.
  int end;         ///< That of its group.
};

/// They start at 0, but for the first.
struct alignas(16) ListCounters {
  int row_tiles;
  /// The spans that blocks have drawn, for each of the two products that a list serves.
  std::array<int, 2> drawn = {};
  int fetched_rows = 0;
  int late_warps = 0;  ///< See `Handover`.
};

/// It points to the device's memory. The CPU back end uses only `rows`.
struct GroupList {
  int groups = 0;
  Divisor tile_rows = Divisor(1);
  int band_tiles = 16;  ///< A power of two.
  int most_row_tiles = 0;
  GroupRows* rows = nullptr;
  ListCounters* counters = nullptr;
  Band* bands = nullptr;  ///< For each row tile.
};

}  // namespace tileweft::detail::grouped
