#pragma once

#include "gemm/grouped/groups.hpp"
#include "kernels/tile/scan.hpp"

namespace tileweft::detail::grouped {

/// Prefix sums over the `Threads` of a block, carried on from one call to the next.
template <int Threads>
class BlockScan {
 public:
  using Shared = std::array<int, Threads / warp_size>;

  TILEWEFT_DEVICE explicit BlockScan(Shared& warp_sums) : warp_sums_(warp_sums) {}

  /// Block-wide: the sum of the values of all lower threads, and of all earlier calls.
  TILEWEFT_DEVICE int before(int value) {
    const int warp = ptx::thread_index() / warp_size;
    const int in_warp = warp::running_sum(value);
    ptx::sync_block();
    if (ptx::lane_index() == warp_size - 1) warp_sums_[warp] = in_warp;
    ptx::sync_block();
    const int of_warp = ptx::lane_index() < Threads / warp_size ? warp_sums_[ptx::lane_index()] : 0;
    const int sum = total_ + ptx::sum_lanes(ptx::lane_index() < warp ? of_warp : 0) + in_warp - value;
    total_ += ptx::sum_lanes(of_warp);
    return sum;
  }

  [[nodiscard]] TILEWEFT_DEVICE int total() const { return total_; }

 private:
  Shared& warp_sums_;
  int total_ = 0;
};

/// Block-wide: appends each thread's group to a list, in the order of the threads. `tiles` counts the row tiles.
template <int Threads>
TILEWEFT_DEVICE void list_row_tiles(const GroupList& list, BlockScan<Threads>& tiles, int group, GroupRows rows) {
  const int count = list.tile_rows.divide(rows.end - rows.begin + list.tile_rows.value() - 1);
  const int first = tiles.before(count);
  TILEWEFT_NO_UNROLL
  for (int tile = 0; tile < count; ++tile) {
    const int start = tile & -list.band_tiles;
    list.bands[first + tile] = {group, first + start, rows.begin + start * list.tile_rows.value(), rows.end};
  }
  if (ptx::thread_index() == 0) *list.counters = {.row_tiles = tiles.total()};
}

}  // namespace tileweft::detail::grouped
