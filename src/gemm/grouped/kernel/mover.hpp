#pragma once

#include "gemm/grouped/kernel/scheduler.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::grouped {

/// Warp-wide. Moves the rows that `next_row()` gives, until one is past the last.
TILEWEFT_DEVICE void move_rows(const MoveParams& params, const auto& next_row) {
  constexpr int depth = 16;  // Loads in flight.
  const Matrix& matrix = params.near.matrix;
  const int* const indices = params.near.indices;
  int* const arrived = params.near.arrived;
  const auto vectors = static_cast<int>(matrix.columns / 8);
  ptx::wait_for_earlier_kernel();
  const int count = ptx::broadcast(*params.far.count, 0);
  TILEWEFT_NO_UNROLL
  for (int row = next_row(); row < count; row = next_row()) {
    std::byte* const far = params.far.addresses[row];
    if (ptx::all_lanes(far == nullptr)) continue;
    const int index = indices == nullptr ? row : indices[row];
    std::byte* const near = matrix.data + 2 * index * matrix.row_stride;
    const auto* const from = reinterpret_cast<const Vector*>(params.sends ? near : far);
    auto* const to = reinterpret_cast<Vector*>(params.sends ? far : near);
    TILEWEFT_NO_UNROLL
    for (int first = ptx::lane_index(); first < vectors; first += depth * warp_size) {
      std::array<Vector, depth> parts{};
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i * warp_size < vectors) parts[i] = from[first + i * warp_size];
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i * warp_size < vectors) to[first + i * warp_size] = parts[i];
      }
    }
    ptx::sync_warp();
    if (arrived != nullptr && ptx::lane_index() == 0) ptx::add_to_counter(arrived[index], 1);
    ptx::sync_warp();
  }
}

/// A grouped GEMM whose first blocks fetch its rows before all else. Their warps draw the rows from a counter, so the
/// rows arrive roughly in order, and none is left to a block that has yet to start.
template <class Gemm>
struct Fetching : Gemm {
  TILEWEFT_DEVICE static void run(const GroupedParams& params, Gemm::Shared& shared) {
    const RowSchedule& schedule = params.mainloop.schedule;
    if (ptx::block_index() < schedule.fetching_blocks) {
      move_rows({params.fetched, params.source, false}, [&] { return draw(schedule.list.counters->fetched_rows); });
    }
    Gemm::run(params, shared);
  }
};

}  // namespace tileweft::detail::grouped
