#pragma once

#include <array>

#include "quant/formats/weight.hpp"
#include "runtime/matrix.hpp"

// The weights that activations are multiplied by. With those, the 4-bit GEMM is defined as the dense one is.

namespace tileweft::detail::w4a16 {

/// What each code stands for beside activations of `dtype`: scale * (code - zero), with the scale rounded to `dtype`,
/// and then the product. If the zero has a fraction, that and its product with the scale are rounded too.
std::array<float, 16> reference_weights(float scale, float zero, DType dtype);

/// Writes them all to a host matrix of the activations' type.
void write_reference_weights(const quant::WeightData& weight, const Matrix& out);

}  // namespace tileweft::detail::w4a16
