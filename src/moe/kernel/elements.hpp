#pragma once

#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::moe {

TILEWEFT_DEVICE float element_at(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  float value = 0;
  with_type(matrix.dtype, [&]<DType Type>() { value = Packed<Type, 1>::load(matrix.at(0, row, column))[0]; });
  return value;
}

TILEWEFT_DEVICE void set_element(const Matrix& matrix, std::int64_t row, std::int64_t column, float value) {
  store_in_row(std::array{value}, 1, matrix, matrix.at(0, row, column), true);
}

/// Warp-wide. Every lane gets the same bits.
TILEWEFT_DEVICE float sum_of_lanes(float value) {
  TILEWEFT_UNROLL
  for (int mask = 1; mask < warp_size; mask *= 2) value += ptx::exchange(value, mask);
  return value;
}

}  // namespace tileweft::detail::moe
