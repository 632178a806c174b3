#pragma once

#include "runtime/device.hpp"
#include "runtime/matrix.hpp"

namespace tileweft::detail::w4a16 {

/// to[row, position] = from[row, columns[position]], or 0 where that is negative. The elements have 16 bits. The rows
/// of `to` are contiguous and aligned.
void gather_columns(const Queue& queue, const Matrix& from, const std::int32_t* columns, const Matrix& to);

/// A block takes some rows, and of those one window of positions.
struct GatherColumnsParams {
  static constexpr int threads = 512;
  static constexpr int blocks_per_sm = 2;
  /// A row that is longer, or is not whole vectors, is read where it lies.
  static constexpr int buffer_vectors = 4096;

  Matrix from;
  Matrix to;
  const Vector* columns;
  bool buffered;
  Divisor rows;
  int row_blocks;  ///< For each window.
  Divisor windows;
  int window_fours;  ///< A thread takes four positions at a time.
};

}  // namespace tileweft::detail::w4a16
