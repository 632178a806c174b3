#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/driver/kernel_table.hpp"

namespace tileweft::detail {

/// The launch shape of kernels that only stream memory. Their blocks take pieces of work in a grid-stride loop.
struct StreamingKernel {
  static constexpr int threads = 256;
  static constexpr int blocks_per_sm = 4;

  /// `queue` is a `Queue`, which is host code.
  static Grid grid_for(std::int64_t pieces, const auto& queue) {
    return {.blocks = static_cast<int>(std::min<std::int64_t>(pieces, queue.most_blocks(blocks_per_sm)))};
  }
};

}  // namespace tileweft::detail
