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

struct CopyParams {
  /// A block moves squares of `side` x `side` elements, or runs of `run_vectors` vectors.
  static constexpr int side = 64;
  static constexpr int run_vectors = 1024;

  Matrix from;
  Matrix to;
  bool read_down;  ///< Whether `from` is read down its columns. `to` is always written along its rows.
  const std::uint64_t* failure;
  bool is_in_place;
};

}  // namespace tileweft::detail
