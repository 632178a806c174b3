#include "tileweft/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>

#include "io/json.hpp"
#include "runtime/fail.hpp"
#include "w4a16/checkpoint_layer.hpp"

namespace tileweft {
namespace detail {

struct CheckpointState {
  std::string folder;
  CheckpointOptions options;
  CheckpointConfig config;
  TensorFiles files;
  std::set<std::string> layers;

  mutable std::mutex mutex;
  /// Copies of the tensors that were asked for and lie at unaligned addresses.
  mutable std::map<std::string, std::vector<std::byte>> aligned;
};

}  // namespace detail

namespace {

using namespace detail;

CheckpointLayer open_layer(const CheckpointState& state, const std::string& name) {
  if (state.layers.contains(name)) return {name, state.config, state.files};
  if (const auto plain = state.files.find(name + ".weight"); plain != state.files.end()) {
    fail(ErrorKind::file, "layer {} in {} is not quantised to 4 bits; its weight is the plain tensor {}", quote(name),
         plain->second->path().string(), quote(plain->first));
  }
  if (state.layers.empty()) fail(ErrorKind::file, "{} has no layer {}; none is quantised", state.folder, quote(name));
  fail(ErrorKind::file, "{} has no layer {}; it has {}, such as {}", state.folder, quote(name), state.layers.size(),
       quote(*state.layers.begin()));
}

TensorFiles open_files(const CheckpointState& state, std::string_view suffix) {
  if (!state.options.files.empty()) return open_tensor_files(state.folder, state.options.files);
  return open_tensor_folder(state.folder, suffix, state.config.base_name);
}

void open_quantized(CheckpointState& state) {
  const TensorSuffixes suffixes = suffixes_of(state.config.format);
  state.files = open_files(state, suffixes.qweight);
  // A layer that has lost its codes is reported, not passed over. But other kinds of layer have scales and zeros too.
  for (const auto& [name, file] : state.files) {
    for (const std::string_view suffix : {suffixes.qweight, suffixes.scales, suffixes.zeros}) {
      if (!name.ends_with(suffix)) continue;
      const std::string layer = name.substr(0, name.size() - suffix.size());
      if (suffix == suffixes.qweight || !state.files.contains(layer + ".weight")) state.layers.insert(layer);
    }
  }
}

TensorFiles open_unquantized(const CheckpointState& state) {
  TensorFiles files = open_files(state, "");
  for (const auto& [name, file] : files) {
    for (const QuantFormat format : {QuantFormat::gptq, QuantFormat::compressed_tensors}) {
      if (!name.ends_with(suffixes_of(format).qweight)) continue;
      fail(ErrorKind::file,
           "{} has the packed tensor {}, but no quantize_config.json, and no config.json with a quantization_config",
           state.folder, quote(name));
    }
  }
  return files;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, const CheckpointOptions& options) {
  if (options.gptq_zeros > GptqZeros::as_stored) {
    fail(ErrorKind::invalid_argument, "Checkpoint: gptq_zeros is the unknown value {}",
         static_cast<int>(options.gptq_zeros));
  }
  const auto state = std::make_shared<CheckpointState>();
  state->folder = folder.string();
  state->options = options;
  if (std::optional<CheckpointConfig> config = read_checkpoint_config(folder)) {
    state->config = *std::move(config);
    if (options.gptq_zeros == GptqZeros::automatic) state->options.gptq_zeros = state->config.zeros;
    open_quantized(*state);
  } else {
    state->files = open_unquantized(*state);
  }
  state_ = state;
}

std::vector<LayerInfo> Checkpoint::layers() const {
  std::vector<LayerInfo> layers;
  layers.reserve(state_->layers.size());
  for (const std::string& name : state_->layers) layers.push_back(open_layer(*state_, name).info());
  std::ranges::sort(
      layers, [](const LayerInfo& a, const LayerInfo& b) { return ::strverscmp(a.name.c_str(), b.name.c_str()) < 0; });
  return layers;
}

QuantizedWeight Checkpoint::weight(const std::string& layer, const WeightPart& part) const {
  return open_layer(*state_, layer).read(part, state_->options.gptq_zeros);
}

std::optional<ConstTensor> Checkpoint::bias(const std::string& layer) const {
  return open_layer(*state_, layer).info().has_bias ? std::optional(tensor(layer + ".bias")) : std::nullopt;
}

std::vector<std::string> Checkpoint::tensor_names() const {
  std::vector<std::string> names;
  names.reserve(state_->files.size());
  for (const auto& [name, file] : state_->files) names.push_back(name);
  return names;
}

bool Checkpoint::contains(const std::string& name) const { return state_->files.contains(name); }

ConstTensor Checkpoint::tensor(const std::string& name) const {
  if (!contains(name)) fail(ErrorKind::file, "{} has no tensor {}", state_->folder, quote(name));
  const SafetensorsFile& file = *state_->files.at(name);
  ConstTensor view = file.tensor(name);
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0) return view;
  const auto* first = static_cast<const std::byte*>(view.data);
  const SafetensorsFile::Entry& entry = file.entry(name);
  const std::scoped_lock lock(state_->mutex);
  view.data = state_->aligned.try_emplace(name, first, first + (entry.end - entry.begin)).first->second.data();
  return view;
}

}  // namespace tileweft
