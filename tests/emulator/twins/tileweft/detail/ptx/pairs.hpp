#pragma once

#include <algorithm>

#include "tileweft/detail/ptx/convert.hpp"

namespace tileweft::detail::ptx {

template <Half Type>
std::uint32_t fma(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto half = [&](unsigned shift) {
    return fused(widen<Type>(a >> shift), widen<Type>(b >> shift), widen<Type>(c >> shift),
                 Type == Half::f16 ? DType::f16 : DType::bf16);
  };
  return pack<Type>(half(0), half(16));
}

inline std::uint32_t multiply_clamped(std::uint32_t a, std::uint32_t b) {
  const auto half = [&](unsigned shift) {
    return std::min(std::max(0.0F, from_f16(a >> shift) * from_f16(b >> shift)), 1.0F);
  };
  return pack<Half::f16>(half(0), half(16));
}

template <int Index>
std::uint32_t twice(std::uint32_t pair) {
  return (pair >> (16 * Index) & 0xFFFFU) * 0x10001U;
}

inline std::uint32_t mask_and_set(std::uint32_t word, std::uint32_t mask, std::uint32_t bits) {
  return (word & mask) | bits;
}

}  // namespace tileweft::detail::ptx
