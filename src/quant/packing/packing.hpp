#pragma once

#include <cstddef>
#include <cstdint>

#include "quant/formats/weight.hpp"
#include "quant/packing/arrangement.hpp"
#include "runtime/memory.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::quant {

/// A packed weight is its weight tiles, [batches][lines][steps], and then the two tables of its `Arrangement`. A *line*
/// of weight tiles is 128 outputs through all of K.
struct PackedLayout {
  bool batched = false;
  std::int64_t batches = 1;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t groups = 0;
  std::int64_t steps = 0;
  WeightTile weight_tile = {};
  bool gathers = false;

  [[nodiscard]] Dims sizes() const { return batched ? Dims{batches, n, k} : Dims{n, k}; }
  [[nodiscard]] std::int64_t lines() const { return ceil_div(n, WeightTile::outputs); }
  [[nodiscard]] std::int64_t positions() const { return steps * WeightTile::depth; }

  /// The byte offset of the weight tile that holds `output` in `step`.
  [[nodiscard]] std::size_t weight_tile_offset(std::int64_t batch, std::int64_t output, std::int64_t step) const {
    return ((batch * lines() + output / WeightTile::outputs) * steps + step) * weight_tile.bytes();
  }
  [[nodiscard]] std::size_t columns_offset() const { return weight_tile_offset(batches, 0, 0); }
  [[nodiscard]] std::size_t quant_groups_offset() const {
    return columns_offset() + positions() * sizeof(std::int32_t);
  }
  [[nodiscard]] std::size_t bytes() const {
    return quant_groups_offset() + steps * weight_tile.scale_groups() * sizeof(std::int32_t);
  }
};

struct PackedData {
  PackedLayout layout;
  Device device;
  Memory memory;
};

constexpr DType dtype_of(Half type) { return type == Half::f16 ? DType::f16 : DType::bf16; }

/// The type in which weight tiles hold this weight's scales.
Half packed_scale_type(const WeightData& weight);

/// A scale group's scale and zero point, for one output of the weight tile at `data`.
inline float scale_in(const std::byte* data, const WeightTile& weight_tile, int scale_group, int output) {
  return load_element(data + weight_tile.scale_offset(scale_group, output), dtype_of(weight_tile.scale_type));
}
inline float zero_in(const std::byte* data, const WeightTile& weight_tile, int scale_group, int output) {
  return weight_tile.has_zeros ? load_element(data + weight_tile.zero_offset(scale_group, output), DType::f16)
                               : symmetric_zero;
}

/// For both, `packed` is host memory of `layout.bytes()`.
void pack(const WeightData& weight, const Arrangement& arrangement, const PackedLayout& layout, std::byte* packed);
WeightData unpack(const PackedLayout& layout, const std::byte* packed);

}  // namespace tileweft::detail::quant
