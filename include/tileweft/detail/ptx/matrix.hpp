#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Warp-wide: stores four 8 x 8 matrices of 16-bit elements to shared memory. In `pairs[j]`, lane l holds
/// columns 2 * (l%4) and the next of row l/4 of matrix j. Its `row` is where row l%8 of matrix l/8 goes.
TILEWEFT_DEVICE void store_matrices(Vector& row, const std::array<std::uint32_t, 4>& pairs) {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(&row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
#else
  const unsigned lane = threadIdx.x % warp_size;
  TILEWEFT_UNROLL
  for (int matrix = 0; matrix < 4; ++matrix) {
    const std::uint32_t start = __shfl_sync(~0U, shared_address(&row), 8 * matrix + lane / 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(start + lane % 4 * 4), "r"(pairs[matrix]) : "memory");
  }
#endif
}

/// Warp-wide: the inverse of `store_matrices`.
TILEWEFT_DEVICE std::array<std::uint32_t, 4> load_matrices(const Vector& row) {
  std::array<std::uint32_t, 4> pairs{};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(&row))
               : "memory");
  return pairs;
}

/// The same, but each matrix is transposed.
TILEWEFT_DEVICE std::array<std::uint32_t, 4> load_transposed_matrices(const Vector& row) {
  std::array<std::uint32_t, 4> pairs{};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(&row))
               : "memory");
  return pairs;
}

}  // namespace tileweft::detail::ptx
