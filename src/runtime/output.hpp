#pragma once

#include <array>

#include "runtime/matrix.hpp"

namespace tileweft::detail {

/// A matrix that is scaled and added to a result. A bias is one whose rows are all the same.
struct Addend {
  Matrix matrix;
  float scale = 0;
  bool aligned = false;  ///< `matrix.has_aligned_rows()`, which a kernel cannot ask.
};

/// Where fp32 results go, and what is added to them, in order, before they are rounded.
struct Output {
  Matrix matrix;
  bool aligned = false;
  int addend_count = 0;
  std::array<Addend, 2> addends;

  Output() = default;
  explicit Output(const Matrix& destination) : matrix(destination), aligned(destination.has_aligned_rows()) {}

  void add(const Matrix& addend, float scale) {
    addends.at(addend_count++) = {.matrix = addend, .scale = scale, .aligned = addend.has_aligned_rows()};
  }

  [[nodiscard]] Output transposed() const {
    Output result(matrix.transposed());
    for (int i = 0; i < addend_count; ++i) result.add(addends[i].matrix.transposed(), addends[i].scale);
    return result;
  }

  [[nodiscard]] Output row_slice(Range range) const {
    Output result(matrix.row_slice(range));
    for (int i = 0; i < addend_count; ++i) result.add(addends[i].matrix.row_slice(range), addends[i].scale);
    return result;
  }
};

}  // namespace tileweft::detail
