#pragma once

#include <cstdint>
#include <numbers>

#include "tileweft/detail/ptx/math.hpp"

namespace tileweft::detail::sampling {

/// A counter-based generator: Gumbel noise in base 2, plus a constant, as a function of the token.
class GumbelNoise {
 public:
  TILEWEFT_ANYWHERE GumbelNoise(std::int64_t seed, std::int64_t stream, std::int64_t position)
      : key_(absorb(absorb(absorb(0, seed), stream), position)) {}

  TILEWEFT_ANYWHERE float operator()(int token) const {
    const std::uint32_t bits =
        mix(mix(token + static_cast<std::uint32_t>(key_)) ^ static_cast<std::uint32_t>(key_ >> 32U));
    const float uniform = (static_cast<float>(bits) + 0.5F) * 0x1.fffffeP-33F;  // Neither 0 nor 1.
    // -log2(1 - uniform). The least values win, and only a series keeps their digits.
    constexpr float first = std::numbers::log2e_v<float>;
    const float series = uniform * (first + uniform * (first / 2 + uniform * (first / 3)));
    return -ptx::log2(uniform < 0x1p-6F ? series : -ptx::log2(1 - uniform));
  }

 private:
  /// A step of SplitMix64.
  TILEWEFT_ANYWHERE static std::uint64_t absorb(std::uint64_t state, std::int64_t value) {
    state += (static_cast<std::uint64_t>(value) + 1) * 0x9E37'79B9'7F4A'7C15;
    state = (state ^ state >> 30U) * 0xBF58'476D'1CE4'E5B9;
    state = (state ^ state >> 27U) * 0x94D0'49BB'1331'11EB;
    return state ^ state >> 31U;
  }

  /// MurmurHash3's finaliser, less its last step, which changes only low bits.
  TILEWEFT_ANYWHERE static std::uint32_t mix(std::uint32_t bits) {
    bits = (bits ^ bits >> 16U) * 0x85EB'CA6B;
    return (bits ^ bits >> 13U) * 0xC2B2'AE35;
  }

  std::uint64_t key_;
};

}  // namespace tileweft::detail::sampling
