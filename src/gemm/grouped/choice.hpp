#pragma once

#include "gemm/grouped/problem.hpp"

// Chooses tiles. The host does not know the groups' sizes, so it plans for rows that fall into them at random. Every
// tile is right for any sizes, and no choice changes a result's bits.

namespace tileweft::detail::grouped {

/// The rows that are expected, in all groups together.
struct Load {
  double rows;
  int groups;

  /// The row tiles of this height that they are expected to make.
  [[nodiscard]] double row_tiles(int height) const;
};

/// The height of the row tiles, for products with these weights.
int choose_tile_rows(const Load& load, const Weights& weights, Tier tier);

/// One of the tier's forms for 16-bit weights. A product that `hands_over` to the next also gathers its rows.
TileForm choose_form(const Load& load, const Weights& weights, int tile_rows, bool hands_over, const GpuModel& gpu,
                     int sms);

/// The tiles of a span, on a GPU with room for so many `blocks`.
std::int64_t choose_span_tiles(double row_tiles, std::int64_t tiles_across, std::int64_t steps, int blocks);

}  // namespace tileweft::detail::grouped
