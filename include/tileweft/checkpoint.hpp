#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tileweft/fp8.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft {

namespace detail::quant {
struct CheckpointState;
}

struct CheckpointOptions {
  /// How to read the zeros of a GPTQ checkpoint. Other formats ignore this option.
  GptqZeros gptq_zeros = GptqZeros::automatic;
  /// Exactly the safetensors files to read, each absolute or relative to the folder. If the list is empty, the files
  /// are chosen as transformers would choose them.
  std::vector<std::filesystem::path> files = {};
};

/// A 4-bit layer of a checkpoint.
struct LayerInfo {
  /// The layer's name, such as "model.layers.0.mlp.down_proj".
  std::string name = {};
  /// The format that the config names. `Checkpoint::weight` may find from the tensors that GPTQ's version differs.
  QuantFormat format = QuantFormat::gptq;
  std::int64_t n = 0;  ///< The number of outputs.
  std::int64_t k = 0;  ///< The number of inputs.
  /// How many inputs share a scale, or -1 if a whole row does.
  std::int64_t group_size = 0;
  /// Whether the layer's `g_idx` assigns inputs to groups out of order, whatever the config says.
  bool act_order = false;
  bool has_bias = false;
  /// Why `Checkpoint::weight` refuses this layer, as it does a layer of 8 bits or with an adapter. The sizes are then
  /// 0. It is unset for a supported layer.
  std::optional<std::string> refusal = std::nullopt;
  /// The full names of the tensors that belong to the layer, its bias included.
  std::vector<std::string> tensors = {};
};

/// A layer of a checkpoint whose weight is in FP8.
struct Fp8LayerInfo {
  std::string name = {};
  std::int64_t n = 0;  ///< The number of outputs.
  std::int64_t k = 0;  ///< The number of inputs.
  Fp8Block block = {};
  /// The full names of the tensors that belong to the layer, its bias included.
  std::vector<std::string> tensors = {};
};

/// The outputs and inputs of a layer to read. An unset range means the whole dimension.
struct WeightPart {
  std::optional<Range> outputs = std::nullopt;
  std::optional<Range> inputs = std::nullopt;
};

/// A folder of GPTQ, AWQ, compressed-tensors, FP8 or unquantised weights, as it was downloaded. Its files are mapped,
/// and read only as layers are asked for. Copies share the files, and any thread may call any method.
class TILEWEFT_API Checkpoint {
 public:
  /// Reads the config and the files' headers.
  explicit Checkpoint(const std::filesystem::path& folder, const CheckpointOptions& options = {});

  /// Lists the 4-bit layers, sorted by name with layer 2 before layer 10. It checks shapes, and reads no weights.
  [[nodiscard]] std::vector<LayerInfo> layers() const;

  /// Copies a 4-bit layer's weight, or a part of that weight, out of the files.
  [[nodiscard]] QuantizedWeight weight(const std::string& layer, const WeightPart& part = {}) const;
  /// A quantised layer's bias, [N], if there is one. The view is valid while this object or a copy lives.
  [[nodiscard]] std::optional<ConstTensor> bias(const std::string& layer) const;

  /// As `layers`, for those in FP8.
  [[nodiscard]] std::vector<Fp8LayerInfo> fp8_layers() const;
  /// Copies an FP8 layer's codes and scales as they are stored. A part that starts inside a block has smaller blocks,
  /// whose scales repeat.
  [[nodiscard]] Fp8Weight fp8_weight(const std::string& layer, const WeightPart& part = {}) const;

  /// The full name of every tensor in the files, sorted.
  [[nodiscard]] std::vector<std::string> tensor_names() const;
  /// Whether there is a tensor of this full name, such as "model.norm.weight".
  [[nodiscard]] bool contains(const std::string& name) const;
  /// Views the f16, bf16 or f32 tensor of this full name. The view is on the host, contiguous and aligned, and is valid
  /// while this object or a copy lives.
  [[nodiscard]] ConstTensor tensor(const std::string& name) const;

 private:
  std::shared_ptr<const detail::quant::CheckpointState> state_;
};

}  // namespace tileweft
