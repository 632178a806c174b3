#pragma once

#include <cstddef>

#include "tileweft/detail/hardware_types.hpp"

namespace tileweft::detail::quant {

/// The unit of a packed weight: 128 outputs by one *step* of 128 positions along K, in the order that lanes read them.
///
///     codes    [8 warp tiles][2][32 lanes][4] words    A *warp tile* is 16 outputs. A lane's word i is its MMA
///                                                      fragment of the i-th *slice* of 16 positions.
///     scales   [scale groups][64][1 or 2] words        The scales of two outputs, then their f16 zeros, if any.
///
/// Lane l has outputs 2 * (l/4) and 2 * (l/4) + 1 of its warp tile, so that its results are adjacent. In a slice, it
/// has positions 2 * (l%4) and the next, and the two that lie 8 further on. Register j of the fragment comes from
/// nibbles j and j + 4 of the word, which are two adjacent positions.
///
/// A *scale group* is a set of a step's positions for which the tile stores one scale and zero per output. Each holds
/// inputs of one quantisation group, and a quantisation group may take many scale groups.
struct WeightTile {
  static constexpr int outputs = 128;
  static constexpr int depth = 128;
  static constexpr int warp_tile_outputs = 16;
  static constexpr int warp_tiles = outputs / warp_tile_outputs;
  static constexpr int slice_depth = 16;
  static constexpr int slices = depth / slice_depth;
  static constexpr int code_bytes = outputs * depth / 2;

  /// A step is cut into this many *runs* of consecutive slices, each with its own scale groups. 1, 2 or 4 runs are of
  /// equal length. 3 runs have four, three and one slices, which hold groups of uneven sizes with little padding.
  int runs = 1;
  /// Whether each of the four lanes that share two outputs has its own scale group in every run. These finer groups
  /// cost a lane nothing, but their positions are not contiguous.
  bool by_lane = false;
  bool has_zeros = false;
  Half scale_type = Half::f16;
  bool is_e2m1 = false;  ///< Whether the codes are floats of 4 bits. There are then four runs, and no zeros.

  [[nodiscard]] constexpr int run_of(int slice) const {
    return runs == 3 ? slice / 4 + slice / 7 : slice * runs / slices;
  }
  [[nodiscard]] constexpr int scale_groups() const { return by_lane ? 4 * runs : runs; }
  [[nodiscard]] constexpr int first_scale_group_of_lane(int lane) const { return by_lane ? lane % 4 * runs : 0; }
  /// `position` may lie beyond the first step. The result then counts the scale groups of the earlier steps too.
  [[nodiscard]] constexpr std::int64_t scale_group_of(std::int64_t position) const {
    const auto in_step = static_cast<int>(position % depth);
    return position / depth * scale_groups() + first_scale_group_of_lane(in_step / 2) + run_of(in_step / slice_depth);
  }

  [[nodiscard]] constexpr int scale_offset(int scale_group, int output) const {
    return code_bytes + (scale_group * outputs + output) / 2 * (has_zeros ? 8 : 4) + output % 2 * 2;
  }
  [[nodiscard]] constexpr int zero_offset(int scale_group, int output) const {
    return scale_offset(scale_group, output) + 4;
  }
  [[nodiscard]] constexpr int bytes() const { return scale_offset(scale_groups(), 0); }

  [[nodiscard]] static constexpr int word_offset(int warp_tile, int lane, int slice) {
    return ((warp_tile * 2 + slice / 4) * warp_size + lane) * 16 + slice % 4 * 4;
  }

  /// One 4-bit code of the weight tile at `data`.
  [[nodiscard]] static constexpr int code(const std::byte* data, int output, int position) {
    const int word = word_offset(output / warp_tile_outputs, output % warp_tile_outputs / 2 * 4 + position % 8 / 2,
                                 position / slice_depth);
    return std::to_integer<int>(data[word + position % 2 * 2 + position / 8 % 2]) >> (output % 2 * 4) & 15;
  }
};

inline constexpr WeightTile largest_weight_tile{.runs = 4, .by_lane = true, .has_zeros = true};

}  // namespace tileweft::detail::quant
