#pragma once

#include <cstddef>

#include "tileweft/detail/hardware_types.hpp"

namespace tileweft::detail::quant {

/// The unit of a packed weight: 128 outputs by one *step* of 128 positions along K, in the order that lanes take them.
///
///     codes    [8 slabs][2][32 lanes][4] words    A slab is 16 outputs. A lane's word i is its fragment of the
///                                                 i-th *slice* of 16 positions.
///     groups   [slots][64][1 or 2] words          The scales of two outputs, and then their f16 zeros, if any.
///
/// Lane l has outputs 2 * (l/4) and the next of its slab, so that its results are neighbours. Of a slice it has
/// positions 2 * (l%4) and the next, and the two that lie 8 further. Nibble j of its word, and nibble j + 4 for the
/// second of each two positions, belong to register j of the fragment.
///
/// A *slot* is the positions of a step that share a group.
struct WeightTile {
  static constexpr int outputs = 128;
  static constexpr int depth = 128;
  static constexpr int warp_tile_outputs = 16;
  static constexpr int warp_tiles = outputs / warp_tile_outputs;
  static constexpr int slice_depth = 16;
  static constexpr int slices = depth / slice_depth;
  static constexpr int code_bytes = outputs * depth / 2;

  /// The runs of slices that have slots of their own. 1, 2 or 4 are equal. 3 are of four slices, three and one, from
  /// which groups of uneven sizes can be put together with little padding.
  int runs = 1;
  /// Whether the four lanes that share two outputs each have their own too. Finer groups then cost a lane nothing, but
  /// their positions are not neighbours.
  bool by_lane = false;
  bool has_zeros = false;
  Half scale_type = Half::f16;

  [[nodiscard]] constexpr int run_of(int slice) const {
    return runs == 3 ? slice / 4 + slice / 7 : slice * runs / slices;
  }
  [[nodiscard]] constexpr int scale_groups() const { return by_lane ? 4 * runs : runs; }
  [[nodiscard]] constexpr int first_scale_group_of_lane(int lane) const { return by_lane ? lane % 4 * runs : 0; }
  /// Both may be counted through several steps.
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

  /// One code of the brick at `data`.
  [[nodiscard]] static constexpr int code(const std::byte* data, int output, int position) {
    const int word = word_offset(output / warp_tile_outputs, output % warp_tile_outputs / 2 * 4 + position % 8 / 2,
                                 position / slice_depth);
    return std::to_integer<int>(data[word + position % 2 * 2 + position / 8 % 2]) >> (output % 2 * 4) & 15;
  }
};

inline constexpr WeightTile largest_weight_tile{.runs = 4, .by_lane = true, .has_zeros = true};

}  // namespace tileweft::detail::quant
