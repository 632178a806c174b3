#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/tensor_folder.hpp"
#include "quant/checkpoint/config.hpp"
#include "quant/formats/gptq_zeros.hpp"
#include "quant/formats/layout.hpp"
#include "quant/formats/weight.hpp"
#include "tileweft/checkpoint.hpp"

namespace tileweft::detail::quant {

/// What follows a layer's name in the names of its tensors.
struct TensorSuffixes {
  std::string_view qweight;
  std::string_view scales;
  std::string_view zeros;
  std::string_view g_idx;
};

constexpr TensorSuffixes suffixes_of(QuantFormat format) {
  if (format != QuantFormat::compressed_tensors) return {".qweight", ".scales", ".qzeros", ".g_idx"};
  return {".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_g_idx"};
}

/// One that is not among the `known`, such as a rotation, an adapter or a scale of activations. It would lie under the
/// layer's name, or beside a layer that PEFT wraps.
std::optional<std::string> unknown_tensor(const TensorFiles& files, std::string_view layer,
                                          std::span<const std::string> known);

/// One 4-bit layer's tensors, found to agree with each other and with the config. It reads no weights until `read`.
class CheckpointLayer {
 public:
  /// The config and the files must outlive this.
  CheckpointLayer(const std::string& name, const CheckpointConfig& config, const TensorFiles& files);
  CheckpointLayer(const CheckpointLayer&) = delete;
  CheckpointLayer& operator=(const CheckpointLayer&) = delete;

  [[nodiscard]] const LayerInfo& info() const { return info_; }
  /// Only for a layer with no `refusal`.
  [[nodiscard]] const WeightLayout& layout() const { return layout_; }
  /// It adds what the config says to `context`. The zeros of any part are read as those of the whole layer would be.
  [[nodiscard]] QuantizedWeight read(const WeightPart& part, GptqZeros gptq_zeros, GptqContext context) const;

 private:
  /// The file with the layer's tensor of this suffix, or null.
  [[nodiscard]] const SafetensorsFile* find(std::string_view suffix) const;
  [[nodiscard]] const SafetensorsFile& require(std::string_view suffix, std::string_view reason = "") const;
  [[nodiscard]] std::string full_name(std::string_view suffix) const { return info_.name + std::string(suffix); }
  [[noreturn]] void reject(const std::string& why) const;

  [[nodiscard]] QuantizedTensors gather();
  [[nodiscard]] ConstTensor zeros();
  [[nodiscard]] ConstTensor g_idx();
  [[nodiscard]] std::int64_t stated_k(const ConstTensor& scales) const;
  void check_groups();
  void check_bias() const;

  const CheckpointConfig* config_;
  const TensorFiles* files_;
  TensorSuffixes suffixes_;
  LayerScheme scheme_;
  LayerInfo info_;
  std::string subject_;  ///< The layer and its files, with which messages start.
  WeightLayout layout_;
  /// Tensors that were converted from another type.
  std::vector<std::uint32_t> packed_zeros_;
  std::vector<std::int32_t> narrow_g_idx_;
};

}  // namespace tileweft::detail::quant
