#pragma once

#include <array>

#include "quant/formats/weight.hpp"
#include "quant/packing/weight_tile.hpp"
#include "runtime/matrix.hpp"

// The exact dequantised weights that the kernels multiply by. The 4-bit GEMM is defined as the dense GEMM with these.

namespace tileweft::detail::w4a16 {

/// The weight of each code, for activations of `dtype`: scale * (code - zero), with the scale and then the product
/// rounded to `dtype`. If the zero point has a fraction, the fraction and its product with the scale are rounded too.
std::array<float, 16> reference_weights(float scale, float zero, DType dtype, bool is_e2m1 = false);

/// The weights of one output of the weight tile at `data`, ordered by position.
std::array<float, quant::WeightTile::depth> reference_step(const std::byte* data, const quant::WeightTile& weight_tile,
                                                           int output, DType dtype);

/// Writes all the dequantised weights to a host matrix of the activations' type.
void write_reference_weights(const quant::WeightData& weight, const Matrix& out);

}  // namespace tileweft::detail::w4a16
