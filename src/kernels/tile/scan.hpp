#pragma once

#include <algorithm>

#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::warp {

/// Warp-wide inclusive prefix sum: the total of the values of this lane and all lower lanes.
TILEWEFT_DEVICE int running_sum(int value) {
  const int lane = ptx::lane_index();
  TILEWEFT_UNROLL
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int before = ptx::broadcast(value, std::max(lane - distance, 0));
    if (lane >= distance) value += before;
  }
  return value;
}

}  // namespace tileweft::detail::warp
