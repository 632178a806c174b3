#pragma once

#include <cstdint>
#include <string>

#include "comm/split.hpp"
#include "runtime/matrix.hpp"
#include "runtime/text.hpp"
#include "tileweft/device/handle.hpp"

// What the host and the kernels of a collective agree on. Elements travel in row-major order, whatever the strides on
// each rank, so the ranks need not agree on those.

namespace tileweft::detail::comm {

/// Some consecutive elements of a matrix, in that order.
struct Run {
  Matrix matrix;
  std::int64_t first;
  std::int64_t count;

  static constexpr Run all_of(const Matrix& matrix) {
    return {matrix, 0, matrix.batches * matrix.rows * matrix.columns};
  }
};

/// How a tensor is cut into a piece for each rank.
struct Cut {
  enum class Kind : std::uint8_t { rows, columns, octets };

  Kind kind;
  Split<std::int64_t> split;

  [[nodiscard]] constexpr Run piece(Matrix whole, int rank) const {
    const Range range = split.range(rank);
    if (kind == Kind::rows) return Run::all_of(whole.row_slice(range));
    if (kind == Kind::columns) return Run::all_of(whole.column_slice(range));
    const std::int64_t count = Run::all_of(whole).count;
    const std::int64_t first = std::min(8 * range.begin, count);
    return {whole, first, std::min(8 * range.end, count) - first};
  }
};

/// Every rank sends all of its tensor to every other, in packets.
struct OneShotParams {
  static constexpr int packet_threads = 256;  ///< Of a block. One more warp keeps the books.

  Call call;
  Matrix from;
  Matrix to;
  int packets;
  int slot_packets;  ///< In the inbox, for one sender.
};

/// Each piece goes to its owner, is summed there, and goes on to every rank. Some collectives need only one half.
struct TwoShotParams {
  static constexpr int threads = 256;

  Call call;
  Matrix from;  ///< Without `scatters`, this rank's piece.
  Matrix to;    ///< Without `gathers`, likewise.
  Cut cut;
  bool scatters;
  bool gathers;
  int root;          ///< If it is not -1, the one rank that has a term, whose bits are kept.
  int slot_vectors;  ///< What a block moves of each piece in a round.
  int rounds;
};

inline std::string collective_kernel(std::string_view algorithm, DType dtype) {
  return std::string(algorithm) + "_" + std::string(name_of(dtype));
}

}  // namespace tileweft::detail::comm
