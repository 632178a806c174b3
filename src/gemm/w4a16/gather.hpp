#pragma once

#include "runtime/device.hpp"
#include "runtime/matrix.hpp"

namespace tileweft::detail::w4a16 {

/// to[row, position] = from[row, columns[position]], or 0 where the column is negative. The elements have 16 bits. The
/// rows of `to` are contiguous and aligned.
void gather_columns(const Queue& queue, const Matrix& from, const std::int32_t* columns, const Matrix& to);

/// A block takes some of the rows, and in each row one *window*: a range of positions.
struct GatherColumnsParams {
  static constexpr int threads = 512;
  static constexpr int blocks_per_sm = 2;
  /// A row that is longer, or is not whole vectors, is gathered straight from global memory.
  static constexpr int buffer_vectors = 4096;

  Matrix from;
  Matrix to;
  const Vector* columns;
  bool buffered;
  Divisor rows;
  int row_blocks;  ///< Blocks per window.
  Divisor windows;
  int window_fours;  ///< A window's length, in the units of four positions that a thread takes at a time.
};

}  // namespace tileweft::detail::w4a16
