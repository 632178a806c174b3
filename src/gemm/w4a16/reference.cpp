#include "gemm/w4a16/reference.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/parallel_for.hpp"
#include "quant/packing/packing.hpp"

namespace tileweft::detail::w4a16 {

std::array<float, 16> reference_weights(float scale, float zero, DType dtype, bool is_e2m1) {
  scale = rounded(scale, dtype);
  const float whole = std::nearbyint(std::clamp(zero, 0.0F, 16.0F));
  const float remainder = fused(rounded(rounded(whole - zero, DType::f16), dtype), scale, 0, dtype);
  std::array<float, 16> weights{};
  for (int code = 0; code < 16; ++code)
    weights.at(code) =
        fused(is_e2m1 ? quant::e2m1_value(code) : static_cast<float>(code) - whole, scale, remainder, dtype);
  return weights;
}

std::array<float, quant::WeightTile::depth> reference_step(const std::byte* data, const quant::WeightTile& weight_tile,
                                                           int output, DType dtype) {
  std::array<std::array<float, 16>, quant::largest_weight_tile.scale_groups()> tables{};
  for (int scale_group = 0; scale_group < weight_tile.scale_groups(); ++scale_group)
    tables[scale_group] =
        reference_weights(quant::scale_in(data, weight_tile, scale_group, output),
                          quant::zero_in(data, weight_tile, scale_group, output), dtype, weight_tile.is_e2m1);
  std::array<float, quant::WeightTile::depth> weights{};
  for (int position = 0; position < quant::WeightTile::depth; ++position)
    weights[position] = tables[weight_tile.scale_group_of(position)][quant::WeightTile::code(data, output, position)];
  return weights;
}

void write_reference_weights(const quant::WeightData& weight, const Matrix& out) {
  const DType scale_type = quant::dtype_of(quant::packed_scale_type(weight));
  cpu::parallel_for(weight.rows(), processor_count(Device::cpu()), [&](std::int64_t row) {
    std::vector<std::array<float, 16>> tables(weight.groups);
    for (std::int64_t group = 0; group < weight.groups; ++group)
      tables[group] = reference_weights(rounded(weight.scale(row, group), scale_type), weight.zero(row, group),
                                        out.dtype, weight.is_e2m1);
    std::byte* to = out.at(row / weight.n, row % weight.n, 0);
    for (std::int64_t k = 0; k < weight.k; ++k, to += out.column_stride * size_of(out.dtype))
      store_element(to, out.dtype, tables[weight.group_of[k]][quant::code_at(weight.row_codes(row), k)]);
  });
}

}  // namespace tileweft::detail::w4a16
