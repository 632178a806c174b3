#pragma once

#include "runtime/device.hpp"
#include "runtime/output.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail::comm {

/// A part of one matrix of a batch.
struct Rectangle {
  int batch;
  int row;
  int column;
  int rows;
  int columns;
};

struct SumParams {
  /// The size of the rectangle that one warp sums at a time.
  static constexpr int rows = 16;
  static constexpr int columns = 256;
  static constexpr int blocks_per_sm = 2;

  WorldHandle world;
  int terms;
  Matrix own;  ///< A padded matrix.
  /// If this is 0, `own` is this rank's term, and its domain's other terms lie at the same offset in their heaps.
  /// Otherwise `own` is the first term, and the others follow it at this stride.
  std::int64_t slot_bytes;
  Output output;
  bool lanes_go_down;  ///< Whether the output is column-major.

  [[nodiscard]] constexpr std::byte* term_of(int rank) const {
    return slot_bytes == 0 ? world.on_rank(own.data, rank) : own.data + rank * slot_bytes;
  }
};

/// Sums the terms in order, in fp32 or i32, on either back end. A failed world's sum is NaN.
void sum_heaps(const Queue& queue, const SumParams& params);

}  // namespace tileweft::detail::comm
