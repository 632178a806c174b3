#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/driver/kernel_table.hpp"

namespace tileweft::detail {

/// The launch shape of kernels that only stream memory. Their blocks take pieces of work in a grid-stride loop.
struct StreamingKernel {
  static constexpr int threads = 256;
  static constexpr int blocks_per_sm = 4;

  static constexpr Grid grid_for(std::int64_t pieces, int sms) {
    return {.blocks = static_cast<int>(std::min(pieces, std::int64_t{blocks_per_sm} * sms))};
  }
};

}  // namespace tileweft::detail
