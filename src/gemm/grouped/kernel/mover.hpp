#pragma once

#include "gemm/grouped/params.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::grouped {

/// Block-wide. The warps of the grid's first `blocks` blocks take the rows in turn, so they arrive roughly in order.
template <int Warps>
TILEWEFT_DEVICE void move_rows(const MoveParams& params, int blocks) {
  constexpr int depth = 16;  // Loads in flight.
  const auto& [matrix, indices, arrived] = params.near;
  const auto vectors = static_cast<int>(matrix.columns / 8);
  ptx::wait_for_earlier_kernel();
  const int count = *params.far.count;
  TILEWEFT_NO_UNROLL
  for (int row = ptx::thread_index() / warp_size * blocks + ptx::block_index(); row < count; row += blocks * Warps) {
    std::byte* const far = params.far.addresses[row];
    if (far == nullptr) continue;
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
  }
}

/// A grouped GEMM whose first blocks fetch its rows. They wait for no other block, and start before those that do.
template <class Gemm>
struct Fetching : Gemm {
  TILEWEFT_DEVICE static void run(const GroupedParams& params, Gemm::Shared& shared) {
    const int blocks = params.mainloop.schedule.fetching_blocks;
    if (ptx::block_index() >= blocks) return Gemm::run(params, shared);
    move_rows<Gemm::threads / warp_size>({params.fetched, params.source, false}, blocks);
  }
};

}  // namespace tileweft::detail::grouped
