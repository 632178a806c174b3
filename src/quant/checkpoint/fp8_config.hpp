#pragma once

#include <optional>

#include "io/settings.hpp"
#include "tileweft/fp8.hpp"

namespace tileweft::detail::quant {

/// What a config says of a layer in FP8.
struct Fp8Scheme {
  /// If it is unset, the shape of the scales must show it.
  std::optional<Fp8Block> block = std::nullopt;
  bool has_byte_scales = false;  ///< Whether scales of the type U8 are exponents.
};

/// For the `quant_method` "fp8".
Fp8Scheme read_fp8_method(const Settings& settings);

/// For a group of compressed-tensors. Nothing unless its `weights`, and any quantised inputs, are in FP8.
std::optional<Fp8Scheme> read_fp8_group(const Settings& group, const Settings& weights);

}  // namespace tileweft::detail::quant
