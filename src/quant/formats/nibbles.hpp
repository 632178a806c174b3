#pragma once

#include <cstdint>

// AWQ and float_zero words hold codes 0, 2, 4, 6, 1, 3, 5, 7, from the lowest bits up. The others hold them in order.

namespace tileweft::detail::quant {

/// Exchanges the bits in `mask` with those `distance` above them.
constexpr std::uint32_t swap_bits(std::uint32_t word, std::uint32_t mask, unsigned distance) {
  const std::uint32_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

constexpr std::uint32_t interleaved(std::uint32_t word) {
  return swap_bits(swap_bits(word, 0x00F000F0U, 4), 0x0000FF00U, 8);
}

constexpr std::uint32_t deinterleaved(std::uint32_t word) {
  return swap_bits(swap_bits(word, 0x0000FF00U, 8), 0x00F000F0U, 4);
}

static_assert(interleaved(0x76543210U) == 0x75316420U && deinterleaved(0x75316420U) == 0x76543210U);

}  // namespace tileweft::detail::quant
