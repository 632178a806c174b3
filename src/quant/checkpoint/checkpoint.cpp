#include "tileweft/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <mutex>
#include <set>

#include "io/json.hpp"
#include "quant/checkpoint/fp8_layer.hpp"
#include "quant/checkpoint/layer.hpp"
#include "runtime/fail.hpp"

namespace tileweft {
namespace detail::quant {

struct CheckpointState {
  std::string folder;
  GptqZeros gptq_zeros = GptqZeros::automatic;
  CheckpointConfig config;
  TensorFiles files;
  std::set<std::string> layers;
  std::set<std::string> fp8_layers;

  /// What all the layers say of GPTQ's zeros, worked out when a layer first needs it.
  GptqContext evidence;

  mutable std::mutex mutex;
  /// Copies of the tensors that were asked for and lie at unaligned addresses.
  mutable std::map<std::string, std::vector<std::byte>> aligned;
};

}  // namespace detail::quant

namespace {

using namespace detail;
using namespace detail::quant;

CheckpointLayer open_layer(const CheckpointState& state, const std::string& name) {
  if (state.layers.contains(name)) return {name, state.config, state.files};
  if (state.fp8_layers.contains(name))
    fail(ErrorKind::file, "layer {} in {} is in FP8, not in 4 bits; read it with fp8_weight", quote(name),
         state.folder);
  if (const auto plain = state.files.find(name + ".weight"); plain != state.files.end()) {
    fail(ErrorKind::file, "layer {} in {} is not quantised to 4 bits; its weight is the plain tensor {}", quote(name),
         plain->second->path().string(), quote(plain->first));
  }
  if (state.layers.empty()) fail(ErrorKind::file, "{} has no layer {}; none is quantised", state.folder, quote(name));
  fail(ErrorKind::file, "{} has no layer {}; it has {}, such as {}", state.folder, quote(name), state.layers.size(),
       quote(*state.layers.begin()));
}

template <class Info>
void sort_by_name(std::vector<Info>& layers) {
  std::ranges::sort(layers,
                    [](const Info& a, const Info& b) { return ::strverscmp(a.name.c_str(), b.name.c_str()) < 0; });
}

void find_layers(CheckpointState& state) {
  const TensorSuffixes suffixes = suffixes_of(state.config.format);
  // A layer that has lost its codes is reported, not passed over. But other kinds of layer have scales and zeros too.
  for (const auto& [name, file] : state.files) {
    for (const std::string_view suffix : {suffixes.qweight, suffixes.scales, suffixes.zeros}) {
      if (!name.ends_with(suffix)) continue;
      std::string layer(name.substr(0, name.size() - suffix.size()));
      if (suffix == suffixes.qweight || !state.files.contains(layer + ".weight")) {
        state.layers.insert(state.layers.end(), std::move(layer));
      }
    }
  }
}

/// AWQ's tensors have GPTQ's names, but its codes are packed along N, so they have fewer columns than its scales.
bool has_awq_shapes(const CheckpointState& state) {
  const auto columns = [&](const std::string& name) -> std::int64_t {
    const auto found = state.files.find(name);
    if (found == state.files.end() || found->second->entry(name).shape.size() != 2) return -1;
    return found->second->entry(name).shape[1];
  };
  return std::ranges::any_of(state.layers, [&](const std::string& layer) {
    const std::int64_t outputs = columns(layer + ".scales");
    return outputs >= codes_per_word && columns(layer + ".qweight") == outputs / codes_per_word;
  });
}

void require_unquantized(const CheckpointState& state) {
  for (const auto& [name, file] : state.files) {
    for (const QuantFormat format : {QuantFormat::gptq, QuantFormat::compressed_tensors}) {
      if (!name.ends_with(suffixes_of(format).qweight)) continue;
      fail(ErrorKind::file,
           "{} has the packed tensor {}, but no quantize_config.json, and no config.json with a quantization_config",
           state.folder, quote(name));
    }
  }
}

/// Visits at most `most` evenly spaced layers. One that cannot be read has no say, and is reported when it is asked
/// for.
void survey(const CheckpointState& state, std::size_t most, const std::function<void(const WeightLayout&)>& visit) {
  const std::size_t count = state.layers.size();
  std::size_t place = 0;
  for (const std::string& name : state.layers) {
    if (place++ * most % count >= most) continue;
    std::optional<CheckpointLayer> layer;
    try {
      layer.emplace(name, state.config, state.files);
    } catch (const Error&) {
      continue;
    }
    if (!layer->info().refusal) visit(layer->layout());
  }
}

void defer_surveys(CheckpointState& state) {
  state.evidence.sample = std::async(std::launch::deferred, [&state] {
    ExcessSample sample;
    survey(state, 32, [&](const WeightLayout& layout) { sample.add(layout); });
    return sample;
  });
  // Zeros that are in dispute are rare, so every layer is searched for them.
  state.evidence.borrow_odds = std::async(std::launch::deferred, [&state] {
    double odds = 0;
    survey(state, state.layers.size(), [&](const WeightLayout& layout) { odds += weigh_disputed_zeros(layout).odds; });
    return odds;
  });
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, const CheckpointOptions& options) {
  if (options.gptq_zeros > GptqZeros::as_stored) {
    fail(ErrorKind::invalid_argument, "Checkpoint: gptq_zeros is the unknown value {}",
         static_cast<int>(options.gptq_zeros));
  }
  const auto state = std::make_shared<CheckpointState>();
  state->folder = folder.string();
  state->gptq_zeros = options.gptq_zeros;
  state->config = read_checkpoint_config(folder);
  CheckpointConfig& config = state->config;
  if (config.is_quantized && !config.has_only_fp8) config.hints.suffix = suffixes_of(config.format).qweight;
  state->files =
      options.files.empty() ? open_tensor_folder(folder, config.hints) : open_tensor_files(folder, options.files);
  state->fp8_layers = find_fp8_layers(state->files);
  if (config.is_quantized) {
    find_layers(*state);
    if (config.may_be_awq && has_awq_shapes(*state)) config.format = QuantFormat::awq;
    defer_surveys(*state);
  } else {
    require_unquantized(*state);
  }
  state_ = state;
}

std::vector<LayerInfo> Checkpoint::layers() const {
  std::vector<LayerInfo> layers;
  layers.reserve(state_->layers.size());
  for (const std::string& name : state_->layers) layers.push_back(open_layer(*state_, name).info());
  sort_by_name(layers);
  return layers;
}

QuantizedWeight Checkpoint::weight(const std::string& layer, const WeightPart& part) const {
  return open_layer(*state_, layer).read(part, state_->gptq_zeros, state_->evidence);
}

std::optional<ConstTensor> Checkpoint::bias(const std::string& layer) const {
  const bool has_bias =
      state_->fp8_layers.contains(layer) ? contains(layer + ".bias") : open_layer(*state_, layer).info().has_bias;
  return has_bias ? std::optional(tensor(layer + ".bias")) : std::nullopt;
}

std::vector<Fp8LayerInfo> Checkpoint::fp8_layers() const {
  std::vector<Fp8LayerInfo> layers;
  layers.reserve(state_->fp8_layers.size());
  for (const std::string& name : state_->fp8_layers)
    layers.push_back(Fp8Layer(name, state_->config, state_->files).info());
  sort_by_name(layers);
  return layers;
}

Fp8Weight Checkpoint::fp8_weight(const std::string& layer, const WeightPart& part) const {
  if (!state_->fp8_layers.contains(layer))
    fail(ErrorKind::file, "{} has no layer {} in FP8", state_->folder, quote(layer));
  return Fp8Layer(layer, state_->config, state_->files).read(part);
}

std::vector<std::string> Checkpoint::tensor_names() const {
  std::vector<std::string> names;
  names.reserve(state_->files.size());
  for (const auto& [name, file] : state_->files) names.emplace_back(name);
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
