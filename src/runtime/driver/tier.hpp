#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tileweft::detail {

/// A set of kernels, named after the oldest architecture that runs it.
enum class Tier : std::uint8_t {
  sm70,  ///< Volta and Turing. It has only the 4-bit GEMM, in f16.
  sm80,  ///< The portable tier: Ampere and all that came later.
  sm90,  ///< Hopper alone.
};

inline constexpr std::array all_tiers{Tier::sm70, Tier::sm80, Tier::sm90};

constexpr std::string_view name_of(Tier tier) {
  constexpr std::array<std::string_view, all_tiers.size()> names{"sm70", "sm80", "sm90"};
  return names.at(static_cast<int>(tier));
}

/// The shared memory that a block can have on every GPU of the tier, consumer cards included.
constexpr int shared_bytes_of(Tier tier) {
  constexpr std::array kibibytes{64, 99, 227};
  return kibibytes.at(static_cast<int>(tier)) << 10;
}

/// The range of tiers that a kernel serves.
struct Tiers {
  Tier first;
  Tier last = first;

  [[nodiscard]] constexpr bool has(Tier tier) const { return first <= tier && tier <= last; }
};

inline constexpr Tiers every_tier{all_tiers.front(), all_tiers.back()};

}  // namespace tileweft::detail
