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

/// A range of a matrix's elements, in row-major order.
struct Run {
  Matrix matrix;
  std::int64_t first;
  std::int64_t count;

  static constexpr Run all_of(const Matrix& matrix) {
    return {matrix, 0, matrix.batches * matrix.rows * matrix.columns};
  }
};

/// How a tensor is cut into a piece for each rank: by rows, by columns, or flattened, in units of eight elements.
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
  static constexpr int packet_threads = 256;  ///< In a block. One more warp handles the call's signals.

  Call call;
  Matrix from;
  Matrix to;
  int packets;
  int slot_packets;  ///< The size of one sender's slot in the inbox.
};

/// Each piece goes to its owner, is summed there, and goes on to every rank. Some collectives need only one half.
struct TwoShotParams {
  static constexpr int threads = 256;

  Call call;
  Matrix from;  ///< The whole input, or only this rank's piece if `scatters` is false.
  Matrix to;    ///< The whole output, or only this rank's piece if `gathers` is false.
  Cut cut;
  bool scatters;
  bool gathers;
  int root;          ///< For a broadcast, the only rank with a term, whose bits are kept. Otherwise -1.
  int slot_vectors;  ///< The vectors of each piece that a block moves in a round.
  int rounds;
};

inline std::string collective_kernel(std::string_view algorithm, DType dtype) {
  return std::string(algorithm) + "_" + std::string(name_of(dtype));
}

}  // namespace tileweft::detail::comm
