#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quant/packing/weight_tile.hpp"

namespace tileweft::detail::quant {

/// Where a weight's inputs go along K, so that each slot of its bricks holds inputs of one group.
///
/// They stay in order if groups change only at multiples of 32. Otherwise they are sorted by group, each group is
/// padded to whole slots, and a call first gathers x to match. That one mechanism serves act-order, cuts inside a group
/// and groups of any size.
struct Arrangement {
  WeightTile weight_tile;
  bool gathers = false;
  std::vector<std::int32_t> columns = {};       ///< The input at each position, or -1.
  std::vector<std::int32_t> quant_groups = {};  ///< The group of each slot, or -1.

  [[nodiscard]] std::int64_t steps() const { return std::ssize(columns) / WeightTile::depth; }
};

/// The one that takes the fewest bytes. `weight_tile` says whether there are zeros.
Arrangement arrange(std::span<const std::int32_t> group_of, std::int64_t groups, WeightTile weight_tile);

}  // namespace tileweft::detail::quant
