#pragma once

#include <cstdint>

#include "io/settings.hpp"

namespace tileweft::detail::quant {

/// Where in a quantisation config some settings stand.
enum class SettingsLevel : std::uint8_t {
  model,
  layer,        ///< An override for some layers, or the `weights` of a group.
  group,        ///< One of compressed-tensors' `config_groups`.
  fp8_model,    ///< With the `quant_method` "fp8".
  fp8_weights,  ///< The `weights` of a group in FP8.
};

/// Throws, naming it, on any setting that may change the result and that the config reader does not act on.
void require_known_settings(const Settings& settings, SettingsLevel level);

/// Throws if auto-round has put a rotation at the top of config.json, outside any quantisation config.
void require_no_rotation(const Settings& model);

}  // namespace tileweft::detail::quant
