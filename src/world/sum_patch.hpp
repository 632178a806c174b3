#pragma once

#include "kernels/elements.hpp"
#include "tileweft/detail/ptx/thread.hpp"
#include "world/sum.hpp"

namespace tileweft::detail {

/// Warp-wide: sums one patch over the ranks into the output, or stores NaN there unless `valid`.
/// `on_rank(address, rank)` leads from an element of `params.own` to the same one of that rank's term.
template <class OnRank>
TILEWEFT_DEVICE void sum_patch(const SumParams& params, Patch patch, bool valid, const OnRank& on_rank) {
  constexpr int octets = Patch::columns / 8;
  const Matrix& own = params.own;
  TILEWEFT_NO_UNROLL
  for (int index = ptx::lane_index(); index < Patch::rows * octets; index += warp_size) {
    // Neighbouring lanes store to neighbouring addresses.
    const int row = patch.row + (params.lanes_go_down ? index % Patch::rows : index / octets);
    const int column = patch.column + 8 * (params.lanes_go_down ? index / Patch::rows : index % octets);
    if (row < 0 || row >= own.rows || column >= own.columns) continue;
    Octet sums;
    sums.fill(valid ? -0.0F : not_a_number);
    const std::byte* address = own.at(patch.batch, row, column);
    with_type(own.dtype, [&]<DType Type>() {
      add_in_order<Type, 64 / sizeof(Packed<Type, 8>)>(sums, valid ? params.world.size : 0,
                                                       [&](int rank) { return on_rank(address, rank); });
    });
    store_neighbours(sums, params.output, patch.batch, row, column);
  }
  ptx::sync_warp();
}

}  // namespace tileweft::detail
