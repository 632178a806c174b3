#pragma once

#include "runtime/matrix.hpp"
#include "tileweft/detail/ptx/math.hpp"

namespace tileweft::detail {

/// A checked `RmsNorm`. An element x of a row becomes x * factor * (its weight + weight_offset).
struct NormSetting {
  Matrix weight;  ///< One row. Without data, every weight is 0.
  bool is_aligned = false;
  float weight_offset = 1;
  float epsilon = 0;
  float per_column = 0;  ///< One over the length of a row.

  [[nodiscard]] TILEWEFT_ANYWHERE float factor(float sum_of_squares) const {
    return ptx::reciprocal_sqrt(sum_of_squares * per_column + epsilon);
  }
};

}  // namespace tileweft::detail
