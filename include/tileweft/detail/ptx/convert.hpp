#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Rounds two values to nearest even. `low` takes the low half, which comes first in memory.
template <Half Type>
TILEWEFT_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t pair = 0;
#if TILEWEFT_ARCHITECTURE >= 80
  if constexpr (Type == Half::f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  if constexpr (Type == Half::f16) {
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    const auto rounded = [](float value) {
      const std::uint32_t bits = __float_as_uint(value);
      return isnan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
    };
    pair = rounded(low) | rounded(high) << 16U;
  }
#endif
  return pair;
}

template <Half Type>
TILEWEFT_DEVICE float widen(std::uint16_t bits) {
  float value = 0;
  if constexpr (Type == Half::f16) {
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  } else {
    value = __uint_as_float(static_cast<std::uint32_t>(bits) << 16U);
  }
  return value;
}

}  // namespace tileweft::detail::ptx
