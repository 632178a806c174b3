#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quant/packing/weight_tile.hpp"

namespace tileweft::detail::quant {

/// The *position* along the packed K of each of a weight's inputs, chosen so that each scale group of a weight tile
/// holds inputs of one quantisation group.
///
/// The inputs stay in order if the quantisation group changes only at multiples of 32. Otherwise they are sorted by
/// group, each group is padded to whole scale groups, and a GEMM first gathers x to match. This one mechanism serves
/// act-order, shards that cut through a group, and groups of any size.
struct Arrangement {
  WeightTile weight_tile;
  bool gathers = false;
  std::vector<std::int32_t> columns = {};       ///< The input at each position, or -1 for padding.
  std::vector<std::int32_t> quant_groups = {};  ///< The quantisation group of each scale group, or -1 if it is unused.

  [[nodiscard]] std::int64_t steps() const { return std::ssize(columns) / WeightTile::depth; }
};

/// Keeps the inputs in order if it can, and otherwise picks the arrangement that takes the fewest bytes. Of
/// `weight_tile`, `runs` and `by_lane` are not read.
Arrangement arrange(std::span<const std::int32_t> group_of, std::int64_t groups, WeightTile weight_tile);

}  // namespace tileweft::detail::quant
