#pragma once

#include <cstdint>

#include "kernels/streaming.hpp"
#include "runtime/device.hpp"
#include "runtime/matrix.hpp"

namespace tileweft::detail {

/// Copies between two matrices of one shape and type, whatever their strides, on either back end. If `failure` points
/// to a word that is not 0 by then, `to` is filled with NaN instead. `from` and `to` may be the same matrix, to ask
/// only for that fill.
void copy_matrix(const Queue& queue, const Matrix& from, const Matrix& to, const std::uint64_t* failure = nullptr);

/// The address from which a kernel must load the rows of `matrix` element by element. It is 0 if they are not
/// contiguous. Otherwise it only keeps an aligned vector from reaching past the last element, where the allocation may
/// end. The matrix must not be empty.
std::uintptr_t vector_limit(const Matrix& matrix);

struct CopyParams {
  /// In `copy_rows`, a thread's *piece* is this many vectors of the target. In `copy_transposed`, it is a square.
  static constexpr int piece_vectors = 4;
  /// In `copy_transposed`, this many neighbouring threads write to the same rows, which fills cache lines.
  static constexpr int band_vectors = 8;
  /// A block of `copy_squares` moves squares of this many elements each way.
  static constexpr int side = 64;

  Matrix from;
  Matrix to;       ///< It is written along its rows.
  bool read_down;  ///< Whether `from` is read down its columns.
  std::uintptr_t from_limit;
  int down;  ///< A batch has `down` x `across` pieces.
  int across;
  /// Whether a piece's vectors lie in consecutive rows. Otherwise they lie in one row, `across` vectors apart.
  bool pieces_go_down;
  bool has_heads;  ///< Whether each row's first vector is only what precedes the row's first aligned address.
  const std::uint64_t* failure;
  bool is_in_place;
};

}  // namespace tileweft::detail
