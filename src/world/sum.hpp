#pragma once

#include "runtime/device.hpp"
#include "runtime/output.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail {

/// The rectangle that one warp sums at a time.
struct Patch {
  static constexpr int rows = 16;
  static constexpr int columns = 64;

  int batch;
  int row;  ///< In the output. The patch may hang over any of its edges.
  int column;
};

struct SumParams {
  WorldHandle world;
  Matrix own;  ///< This rank's term, padded, in its heap. The others lie at the same offset in theirs.
  Output output;
  bool lanes_go_down;  ///< Whether the output is column-major.
};

/// Sums the ranks' terms in fp32 and in rank order, on either back end. A failed world's sum is NaN.
void sum_heaps(const Queue& queue, const SumParams& params);

}  // namespace tileweft::detail
