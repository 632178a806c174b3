#pragma once

#include <array>

#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::warp {

/// Loads that a lane keeps in flight: with few warps, latency sets the rate.
inline constexpr int copy_depth = 8;

/// Copies `count` vectors with ordinary loads and stores, which work over any link. The lanes have met on return,
/// so any one of them may signal for all.
TILEWEFT_DEVICE void copy(Vector* to, const Vector* from, int count) {
  int next = ptx::lane_index();
  for (; next + (copy_depth - 1) * warp_size < count; next += copy_depth * warp_size) {
    std::array<Vector, copy_depth> held;
    TILEWEFT_UNROLL
    for (int i = 0; i < copy_depth; ++i) held[i] = from[next + i * warp_size];
    TILEWEFT_UNROLL
    for (int i = 0; i < copy_depth; ++i) to[next + i * warp_size] = held[i];
  }
  TILEWEFT_NO_UNROLL
  for (; next < count; next += warp_size) to[next] = from[next];
  ptx::sync_warp();
}

}  // namespace tileweft::detail::warp
