#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "runtime/driver/driver.hpp"
#include "runtime/driver/tier.hpp"
#include "tileweft/tensor.hpp"

// Which tier of kernels a GPU is given.

namespace tileweft::detail {

struct TierRules {
  std::vector<Tier> built;
  std::optional<Tier> forced = std::nullopt;

  /// The rules that follow from the linked kernels and TILEWEFT_ARCH. Throws if that variable names no tier.
  static const TierRules& of_this_process();

  /// The best tier that a GPU of this architecture can run, if any.
  [[nodiscard]] std::optional<Tier> choose(int architecture) const;
  /// As `choose`, but throws unless the tier is `least` or better.
  [[nodiscard]] Tier require(std::string_view operation, Device device, const driver::GpuInfo& info, Tier least) const;
};

/// Reads a value of TILEWEFT_ARCH. An empty one forces nothing.
std::optional<Tier> parse_tier(std::string_view text);

}  // namespace tileweft::detail
