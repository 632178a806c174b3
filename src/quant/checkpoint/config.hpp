#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/pattern_list.hpp"
#include "io/tensor_folder.hpp"
#include "quant/checkpoint/fp8_config.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft::detail::quant {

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
  std::optional<Fp8Scheme> fp8 = std::nullopt;  ///< If it is set, the layer has 8 bits.

  /// Why a layer like this cannot be read in 4 bits, as a phrase that follows the config's name.
  [[nodiscard]] std::optional<std::string> refusal() const;
};

/// What the config files of a folder say about its weights.
struct CheckpointConfig {
  bool is_quantized = false;
  std::string file = {};  ///< The main one, for messages.
  FileHints hints = {};

  bool has_only_fp8 = false;  ///< Otherwise the 4-bit layers have the `format`.
  QuantFormat format = QuantFormat::gptq;
  /// If not, `format` is only a default, and the tensors must show which version of GPTQ they are.
  bool names_format = true;
  /// Whether they may even be AWQ's.
  bool may_be_awq = false;
  /// Whether the tool that it names is known to need `GptqZeros::borrow`.
  bool borrows = false;

  /// A layer's scheme is the first of these that applies to it.
  std::map<std::string, LayerScheme> by_name = {};
  std::vector<LayerScheme> by_pattern = {};
  LayerScheme otherwise = {};
  PatternList patterns = {};  ///< One for each of `by_pattern`.

  [[nodiscard]] const LayerScheme& scheme_of(const std::string& layer) const;
};

CheckpointConfig read_checkpoint_config(const std::filesystem::path& folder);

}  // namespace tileweft::detail::quant
