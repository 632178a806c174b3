#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/pattern.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft::detail {

/// What a config says of one layer.
struct LayerScheme {
  bool quantized = true;
  std::int64_t bits = 4;
  std::optional<std::int64_t> group_size = std::nullopt;
  std::optional<bool> symmetric = std::nullopt;
  /// Whether its inputs were reordered, so that it cannot be read without `g_idx`.
  bool needs_g_idx = false;
  /// Any other setting that we cannot read, such as `type "float"`.
  std::string unsupported = {};

  /// Why a layer like this cannot be read, as a phrase that follows the config's name.
  [[nodiscard]] std::optional<std::string> refusal() const;
};

/// What the config files of a folder say about its quantisation.
struct CheckpointConfig {
  std::string file = {};  ///< The main one, for messages.
  QuantFormat format = QuantFormat::gptq;
  std::string base_name = {};  ///< Of the weights' file, if it is given.
  /// How the tool that it names stores the zeros of `gptq`, if that is known.
  GptqZeros zeros = GptqZeros::automatic;
  std::vector<std::string> warnings = {};

  /// A layer's scheme is the first of these that applies to it.
  std::map<std::string, LayerScheme> by_name = {};
  std::vector<std::pair<Pattern, LayerScheme>> by_pattern = {};
  LayerScheme otherwise = {};

  [[nodiscard]] const LayerScheme& scheme_of(const std::string& layer) const;
};

/// Nothing if no file there speaks of quantisation.
std::optional<CheckpointConfig> read_checkpoint_config(const std::filesystem::path& folder);

}  // namespace tileweft::detail
