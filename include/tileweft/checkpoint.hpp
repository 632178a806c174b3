#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tileweft/quantized.hpp"

namespace tileweft {

namespace detail::quant {
struct CheckpointState;
}

struct CheckpointOptions {
  /// It applies only to a checkpoint in GPTQ's layout.
  GptqZeros gptq_zeros = GptqZeros::automatic;
  /// Exactly the safetensors files to read, each absolute or relative to the folder. Empty: those that transformers
  /// would read.
  std::vector<std::filesystem::path> files = {};
};

/// A quantised layer of a checkpoint.
struct LayerInfo {
  /// As in "model.layers.0.mlp.down_proj".
  std::string name = {};
  /// As the config names it. `weight` also judges the version of GPTQ by the tensors.
  QuantFormat format = QuantFormat::gptq;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// -1 for the whole row.
  std::int64_t group_size = 0;
  /// Whether its `g_idx` takes the inputs out of order, whatever the config says.
  bool act_order = false;
  bool has_bias = false;
  /// Set if this is a kind of layer that `weight` refuses, such as one of 8 bits or with an adapter. The sizes are then
  /// 0.
  std::optional<std::string> refusal = std::nullopt;
  /// The full names of the tensors that belong to it, its bias included.
  std::vector<std::string> tensors = {};
};

/// Some of a layer. An unset range is all of it.
struct WeightPart {
  std::optional<Range> outputs = std::nullopt;
  std::optional<Range> inputs = std::nullopt;
};

/// A folder of GPTQ, AWQ, compressed-tensors or unquantised weights, as it was downloaded. Its files are mapped, and
/// read only as layers are asked for. Copies share the files, and any thread may call any method.
class TILEWEFT_API Checkpoint {
 public:
  /// Reads the config and the files' headers.
  explicit Checkpoint(const std::filesystem::path& folder, const CheckpointOptions& options = {});

  /// The quantised layers by name, with layer 2 before layer 10. It checks their shapes, and reads no weights.
  [[nodiscard]] std::vector<LayerInfo> layers() const;

  /// Reads one layer, or only a part of it, into memory of its own.
  [[nodiscard]] QuantizedWeight weight(const std::string& layer, const WeightPart& part = {}) const;
  /// [N], if the layer has one. It is a view like those of `tensor`.
  [[nodiscard]] std::optional<ConstTensor> bias(const std::string& layer) const;

  /// The full name of every tensor in the files, sorted.
  [[nodiscard]] std::vector<std::string> tensor_names() const;
  /// Whether there is a tensor of this full name, such as "model.norm.weight".
  [[nodiscard]] bool contains(const std::string& name) const;
  /// A tensor of f16, bf16 or f32: on the host, contiguous and aligned, and valid while this object or a copy lives.
  [[nodiscard]] ConstTensor tensor(const std::string& name) const;

 private:
  std::shared_ptr<const detail::quant::CheckpointState> state_;
};

}  // namespace tileweft
