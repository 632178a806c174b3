#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Arithmetic on both 16-bit halves of a word at once. Subnormal numbers are kept.

namespace tileweft::detail::ptx {

/// a * b + c, rounded once.
template <Half Type>
TILEWEFT_DEVICE std::uint32_t fma(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  if constexpr (Type == Half::f16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
  }
  return c;
}

/// a * b in f16, clamped to [0, 1].
TILEWEFT_DEVICE std::uint32_t multiply_clamped(std::uint32_t a, std::uint32_t b) {
  asm("mul.rn.sat.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
  return a;
}

/// The low (0) or high (1) half, twice. An `fma` that uses it does this for free.
template <int Index>
TILEWEFT_DEVICE std::uint32_t twice(std::uint32_t pair) {
  if constexpr (Index == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  }
  return pair;
}

/// (word & mask) | bits, which the compiler would make two instructions.
TILEWEFT_DEVICE std::uint32_t mask_and_set(std::uint32_t word, std::uint32_t mask, std::uint32_t bits) {
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(word) : "r"(word), "r"(mask), "r"(bits));
  return word;
}

}  // namespace tileweft::detail::ptx
