#pragma once

#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/convert.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/mma.hpp"

namespace tileweft::detail {

/// Which operand of `mma` a fragment is for, A or B. A fragment of B serves two instructions, with 8 rows each.
enum class Factor : std::uint8_t { first, second };

/// Warp-wide: loads 16 rows by the `slice`th 32 bytes of K, from lines in the layout of an `OperandTile`. The rows
/// start at `own` + `row`, two multiples of 16 with no bit in common, of which `row` should be a constant.
template <Factor Which, Major Order = Major::k, int Count>
TILEWEFT_DEVICE Fragment load_fragment(const SwizzledLines<Count>& tile, unsigned own, int row, int slice) {
  const unsigned lane = ptx::lane_index() & (warp_size - 1);
  const unsigned row_half = Which == Factor::first ? lane / 8 % 2 : lane / 16;
  const unsigned k_half = Which == Factor::first ? lane / 16 : lane / 8 % 2;
  if constexpr (Order == Major::k) {
    return ptx::load_matrices((&tile.lines[own + 8 * row_half + lane % 8])[row][2 * slice ^ k_half ^ lane % 8]);
  } else {
    const auto* const lines = &tile.lines[own / 64 * 64 + 8 * k_half + lane % 8];
    return ptx::load_transposed_matrices(
        lines[row / 64 * 64 + 16 * slice][row % 64 / 8 ^ own % 64 / 8 ^ row_half ^ lane % 8]);
  }
}

/// Rounds a lane's eight values of a 16 x 16 accumulator, to be the A operand of another product.
template <Half Type>
TILEWEFT_DEVICE Fragment as_fragment(const float* sums) {
  return {ptx::pack<Type>(sums[0], sums[1]), ptx::pack<Type>(sums[2], sums[3]), ptx::pack<Type>(sums[4], sums[5]),
          ptx::pack<Type>(sums[6], sums[7])};
}

/// Warp-wide: adds the product of two fragments to a lane's eight values of a 16 x 16 accumulator.
template <Half Type>
TILEWEFT_DEVICE void mma_wide(float* sums, const Fragment& first, const Fragment& second) {
  ptx::mma<Type>(sums, first, second[0], second[1]);
  ptx::mma<Type>(sums + 4, first, second[2], second[3]);
}

}  // namespace tileweft::detail
