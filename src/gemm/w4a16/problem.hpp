#pragma once

#include "gemm/common/fusions.hpp"
#include "quant/packing/packing.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/output.hpp"
#include "tileweft/w4a16.hpp"

namespace tileweft::detail::w4a16 {

/// output = activation(alpha * x * W^T + the output's addends).
struct W4Problem {
  Matrix x;
  quant::PackedLayout weight;
  const std::byte* packed = nullptr;
  float alpha = 1;
  Output output;
  Activation activation = Activation::none;
  Fusions fusions = {};

  [[nodiscard]] const Matrix& y() const { return output.matrix; }
  /// The column of x at each position along the packed K, or -1 for padding.
  [[nodiscard]] const std::int32_t* columns() const {
    return reinterpret_cast<const std::int32_t*>(packed + weight.columns_offset());
  }
};

/// Folds leading dimensions into the rows where the strides allow, since one tall GEMM fills its tiles best.
W4Problem check_w4a16(Arguments& arguments, ConstTensor x, const PackedWeight& weight, Tensor y, GemmOptions options);

}  // namespace tileweft::detail::w4a16
