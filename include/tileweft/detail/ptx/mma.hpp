#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Warp-wide: adds the product of 16 x 16 elements and 16 x 8 to four `sums`, which are laid out as those of `wgmma`.
/// Lane l holds column l/4 of the second factor: rows 2 * (l%4) and the next in `top`, and 8 rows on in `bottom`.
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

}  // namespace tileweft::detail::ptx
