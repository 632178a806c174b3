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

/// What a tier's kernels may use. Plans and kernels ask this, and not which tier they have.
struct Capabilities {
  int shared_bytes;              ///< What a block can have on every GPU of the tier, consumer cards included.
  bool has_async_copy = false;   ///< `cp.async` and mbarriers.
  bool has_tma = false;          ///< The Tensor Memory Accelerator, which copies boxes of a tensor.
  bool has_clusters = false;     ///< Blocks that start together, and reach each other's shared memory.
  bool has_wgmma = false;        ///< Asynchronous tensor cores, which the warp-specialised kernels need.
  bool moves_registers = false;  ///< One warpgroup can give registers to another (`setmaxnreg`).
  bool has_pdl = false;          ///< Programmatic dependent launch: a kernel may start before the previous one ends.
};

constexpr Capabilities capabilities_of(Tier tier) {
  constexpr std::array by_tier{Capabilities{.shared_bytes = 64 << 10},
                               Capabilities{.shared_bytes = 99 << 10, .has_async_copy = true},
                               Capabilities{.shared_bytes = 227 << 10,
                                            .has_async_copy = true,
                                            .has_tma = true,
                                            .has_clusters = true,
                                            .has_wgmma = true,
                                            .moves_registers = true,
                                            .has_pdl = true}};
  return by_tier[static_cast<int>(tier)];
}

/// The range of tiers that a kernel serves.
struct Tiers {
  Tier first;
  Tier last = first;

  [[nodiscard]] constexpr bool has(Tier tier) const { return first <= tier && tier <= last; }
};

inline constexpr Tiers every_tier{all_tiers.front(), all_tiers.back()};

}  // namespace tileweft::detail
