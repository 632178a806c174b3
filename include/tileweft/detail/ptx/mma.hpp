#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Warp-wide: adds the product of 16 x 16 elements and 16 x 8 to the accumulator `sums`, four values a lane in the
/// layout of `wgmma`. Lane l holds column l/4 of the second factor: rows 2 * (l%4) and the next in `top`, and 8 rows on
/// in `bottom`.
template <Half Type>
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes them.
TILEWEFT_DEVICE void mma(float* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom) {
#define TILEWEFT_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(top), "r"(bottom))
  if constexpr (Type == Half::f16) {
    TILEWEFT_MMA("f16");
  } else {
    TILEWEFT_MMA("bf16");
  }
#undef TILEWEFT_MMA
}

// NOLINTBEGIN(readability-non-const-parameter): the instructions write their sums.

/// As `mma`, with one TF32 in each word, so that K is 8.
TILEWEFT_DEVICE void mma_tf32(float* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(top), "r"(bottom));
}

/// As `mma`, with four i8 in each word, so that K is 32.
TILEWEFT_DEVICE void mma_i8(std::int32_t* sums, const Fragment& a, std::uint32_t top, std::uint32_t bottom) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(top), "r"(bottom));
}

/// Warp-wide, and Volta's only kind: four products of 8 x 4 f16 and 4 x 8. Product p belongs to the lanes with l/4%4 =
/// p. Of those, lane l holds row l%4 + l/16 * 4 of the first factor, and that column of the second. Its accumulator
/// value i is in row (l&1) + (i&2) + l/16 * 4 and column (i&4) + (l&2) + (i&1).
TILEWEFT_DEVICE void mma_in_quarters(float* sums, std::array<std::uint32_t, 2> a, std::array<std::uint32_t, 2> b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"
      " {%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]), "+f"(sums[4]), "+f"(sums[5]), "+f"(sums[6]),
        "+f"(sums[7])
      : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
}

// NOLINTEND(readability-non-const-parameter)

}  // namespace tileweft::detail::ptx
