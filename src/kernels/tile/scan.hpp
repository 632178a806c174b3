#pragma once

#include <algorithm>
#include <array>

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

/// Warp-wide: adds up the sums of the warp's teams, each of `team_lanes` adjacent lanes, by a tree of shuffles. Every
/// team gets the totals.
template <std::size_t Count>
TILEWEFT_DEVICE void add_teams(std::array<float, Count>& sums, int team_lanes) {
  TILEWEFT_NO_UNROLL
  for (int mask = team_lanes; mask < warp_size; mask *= 2) {
    TILEWEFT_UNROLL
    for (float& sum : sums) sum += ptx::exchange(sum, mask);
  }
}

}  // namespace tileweft::detail::warp
