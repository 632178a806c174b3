#include "quant/checkpoint/layer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "io/json.hpp"
#include "quant/formats/formats.hpp"
#include "quant/formats/host.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::quant {
namespace {

using Kind = SafetensorsFile::Kind;

/// What would be a bad argument from a caller is here a fault of the file.
template <class Action>
auto blaming_the_file(const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument && error.kind() != ErrorKind::wrong_type) throw;
    throw Error(ErrorKind::file, error.what());
  }
}

}  // namespace

std::optional<std::string> unknown_tensor(const TensorFiles& files, std::string_view layer,
                                          std::span<const std::string> known) {
  const std::string prefix =
      std::string(layer.ends_with(".base_layer") ? layer.substr(0, layer.rfind('.')) : layer) + '.';
  for (auto tensor = files.lower_bound(prefix); tensor != files.end() && tensor->first.starts_with(prefix); ++tensor) {
    if (std::ranges::count(known, tensor->first) == 0) return std::string(tensor->first);
  }
  return std::nullopt;
}

CheckpointLayer::CheckpointLayer(const std::string& name, const CheckpointConfig& config, const TensorFiles& files)
    : config_(&config),
      files_(&files),
      suffixes_(suffixes_of(config.format)),
      scheme_(config.scheme_of(name)),
      info_{.name = name, .format = config.format} {
  std::set<std::string> paths;
  for (const std::string_view suffix : std::initializer_list<std::string_view>{
           suffixes_.qweight, suffixes_.scales, suffixes_.zeros, suffixes_.g_idx, ".weight_shape", ".bias"}) {
    const SafetensorsFile* file = find(suffix);
    if (file == nullptr) continue;
    paths.insert(file->path());
    info_.tensors.push_back(full_name(suffix));
  }
  subject_ = fmt::format("layer {} in {}", quote(name), fmt::join(paths, " and "));
  info_.has_bias = find(".bias") != nullptr;
  if (!scheme_.quantized) reject(fmt::format("it is packed, but {} leaves it unquantised", config.file));
  if (const SafetensorsFile* file = find(".scales");
      file != nullptr && info_.tensors.size() == 1 && file->entry(full_name(".scales")).shape.size() == 1) {
    fail(ErrorKind::file, "tensor {} of {} holds AWQ's scales of an activation, and applying those is not supported",
         quote(full_name(".scales")), file->path().string());
  }
  if (const std::optional<std::string> refusal = scheme_.refusal()) {
    info_.refusal = fmt::format("{} {}", config.file, *refusal);
  } else if (require(suffixes_.qweight).entry(full_name(suffixes_.qweight)).shape.size() == 3) {
    info_.refusal = "it is a stack of weights in one tensor, which is not supported";
  } else if (const std::optional<std::string> tensor = unknown_tensor(files, name, info_.tensors)) {
    info_.refusal =
        fmt::format("it has the tensor {}, which is not supported and may change its result", quote(*tensor));
  }
  if (info_.refusal) return;

  blaming_the_file([&] {
    layout_ = layout_of(subject_, gather());
    check_groups();
    check_bias();
  });
  info_.n = layout_.n;
  info_.k = layout_.k;
}

QuantizedWeight CheckpointLayer::read(const WeightPart& part, GptqZeros gptq_zeros, GptqContext context) const {
  if (info_.refusal) reject(*info_.refusal);
  const Range outputs = part.outputs.value_or(Range{0, layout_.n});
  const Range inputs = part.inputs.value_or(Range{0, layout_.k});
  require_within(subject_, "outputs", outputs, layout_.n);
  require_within(subject_, "inputs", inputs, layout_.k);
  context.is_labelled = config_->names_format;
  context.is_symmetric = scheme_.symmetric.value_or(false);
  context.borrows = config_->borrows;
  // GPTQ's and AWQ's own loaders use the stored zeros whatever the config says, but compressed-tensors' does not.
  if (info_.format == QuantFormat::compressed_tensors && context.is_symmetric && layout_.zeros &&
      count_stored_zeros(layout_)[8] != layout_.n * layout_.groups()) {
    reject(fmt::format("{} calls it symmetric, but its weight_zero_point is not all 0", config_->file));
  }
  const auto read = [&](const std::string& subject, const WeightLayout& layout) {
    const auto reading = [&] { return choose_gptq_zeros(subject_, layout_, gptq_zeros, context); };
    return blaming_the_file(
        [&] { return QuantizedWeight(std::make_shared<WeightData>(read_weight(subject, layout, reading))); });
  };
  if (outputs.size() == layout_.n && inputs.size() == layout_.k) return read(subject_, layout_);

  // Whole words are read, and what precedes the part is then cut off.
  const Range kept_outputs{outputs.begin % codes_per_word, outputs.begin % codes_per_word + outputs.size()};
  const Range kept_inputs{inputs.begin % codes_per_word, inputs.begin % codes_per_word + inputs.size()};
  const Range read_outputs{outputs.begin - kept_outputs.begin, outputs.end};
  const Range read_inputs{inputs.begin - kept_inputs.begin, inputs.end};
  const QuantizedWeight weight =
      read(fmt::format("{}, from output {} and input {} on", subject_, read_outputs.begin, read_inputs.begin),
           layout_.narrowed(read_outputs, read_inputs));
  return weight.shard_columns(kept_outputs).shard_rows(kept_inputs);
}

const SafetensorsFile* CheckpointLayer::find(std::string_view suffix) const {
  const auto found = files_->find(full_name(suffix));
  return found == files_->end() ? nullptr : found->second.get();
}

const SafetensorsFile& CheckpointLayer::require(std::string_view suffix, std::string_view reason) const {
  const SafetensorsFile* file = find(suffix);
  if (file == nullptr) reject(fmt::format("its tensor {} is missing{}", suffix.substr(1), reason));
  return *file;
}

void CheckpointLayer::reject(const std::string& why) const { fail(ErrorKind::file, "{}: {}", subject_, why); }

QuantizedTensors CheckpointLayer::gather() {
  QuantizedTensors tensors{.format = info_.format,
                           .qweight = require(suffixes_.qweight).tensor(full_name(suffixes_.qweight), Kind::integers),
                           .scales = require(suffixes_.scales).tensor(full_name(suffixes_.scales)),
                           .group_size = scheme_.group_size};
  // An empty tensor takes no room in a file, so its other sizes could ask for any amount of memory.
  for (const ConstTensor& tensor : {tensors.qweight, tensors.scales}) {
    if (std::ranges::count(tensor.sizes, 0) > 0)
      reject(fmt::format("it has an empty tensor, {}", shape_text(tensor.sizes)));
  }
  // GPTQ stores its zeros even when they are all 8.
  if (is_gptq(info_.format) || !scheme_.symmetric.value_or(false) || find(suffixes_.zeros) != nullptr)
    tensors.zeros = zeros();
  if (find(suffixes_.g_idx) != nullptr) tensors.g_idx = g_idx();
  if (info_.format == QuantFormat::compressed_tensors) tensors.k = stated_k(tensors.scales);
  return tensors;
}

ConstTensor CheckpointLayer::zeros() {
  const std::string name = full_name(suffixes_.zeros);
  const SafetensorsFile& file = require(suffixes_.zeros);
  const SafetensorsFile::Entry& entry = file.entry(name);
  if (info_.format != QuantFormat::compressed_tensors || entry.dtype != "I8" || entry.shape.size() != 2 ||
      entry.begin == entry.end) {
    return file.tensor(name, Kind::integers);
  }
  // Early releases left them unpacked and signed, as [N, groups].
  const std::vector<std::int64_t>& scales = require(suffixes_.scales).entry(full_name(suffixes_.scales)).shape;
  if (entry.shape != scales) {
    reject(fmt::format("weight_zero_point is [{}], but weight_scale is [{}]", fmt::join(entry.shape, ", "),
                       fmt::join(scales, ", ")));
  }
  const std::vector<std::int64_t> values = file.integers(name);
  const Dims sizes{ceil_div(entry.shape[0], codes_per_word), entry.shape[1]};
  packed_zeros_.resize(sizes[0] * sizes[1]);
  for (std::int64_t index = 0; index < std::ssize(values); ++index) {
    if (values[index] < -8 || values[index] > 7) {
      reject(fmt::format("weight_zero_point holds {}, but must be from -8 to 7", values[index]));
    }
    const std::int64_t row = index / sizes[1];
    packed_zeros_[row / codes_per_word * sizes[1] + index % sizes[1]] |= static_cast<std::uint32_t>(values[index] + 8)
                                                                         << row % codes_per_word * 4;
  }
  return {packed_zeros_.data(), DType::i32, Device::cpu(), sizes};
}

ConstTensor CheckpointLayer::g_idx() {
  const std::string name = full_name(suffixes_.g_idx);
  const SafetensorsFile& file = require(suffixes_.g_idx);
  if (file.entry(name).dtype != "I64" || file.entry(name).shape.size() != 1) return file.tensor(name, Kind::integers);
  for (const std::int64_t group : file.integers(name)) {
    if (!std::in_range<std::int32_t>(group)) reject(fmt::format("g_idx holds {}, which is not a group", group));
    narrow_g_idx_.push_back(static_cast<std::int32_t>(group));
  }
  return {narrow_g_idx_.data(), DType::i32, Device::cpu(), {std::ssize(narrow_g_idx_)}};
}

std::int64_t CheckpointLayer::stated_k(const ConstTensor& scales) const {
  const std::vector<std::int64_t> shape = require(".weight_shape").integers(full_name(".weight_shape"));
  if (shape.size() != 2) reject(fmt::format("weight_shape holds {} numbers, but must hold N and K", shape.size()));
  if (scales.sizes.size() != 2 || scales.sizes[0] != shape[0]) {
    reject(
        fmt::format("weight_scale is {}, but weight_shape is [{}]", shape_text(scales.sizes), fmt::join(shape, ", ")));
  }
  return shape[1];
}

void CheckpointLayer::check_groups() {
  const std::int64_t groups = layout_.groups();
  if (scheme_.needs_g_idx && groups > 1) {
    std::ignore =
        require(suffixes_.g_idx, fmt::format(", though {} says that its inputs were reordered", config_->file));
  }
  std::int64_t length = layout_.group_length;
  if (!layout_.g_idx.empty()) {
    std::vector<std::int64_t> counts(groups);
    for (const std::int32_t group : layout_.g_idx) ++counts[group];
    length = std::ranges::max(counts);
  }
  info_.group_size = scheme_.group_size.value_or(groups == 1 ? -1 : length);
  const std::int64_t expected = ceil_div(layout_.k, group_length(info_.group_size, layout_.k));
  if (scheme_.group_size && groups != expected) {
    reject(fmt::format("scales has {} groups, but {} inputs with a group_size of {} make {}", groups, layout_.k,
                       info_.group_size, expected));
  }
  info_.act_order = !std::ranges::is_sorted(layout_.g_idx);
}

void CheckpointLayer::check_bias() const {
  if (!info_.has_bias) return;
  const ConstTensor bias = require(".bias").tensor(full_name(".bias"));
  if (bias.sizes != Dims{layout_.n}) {
    reject(fmt::format("bias is {}, but must be [{}]", shape_text(bias.sizes), layout_.n));
  }
}

}  // namespace tileweft::detail::quant
