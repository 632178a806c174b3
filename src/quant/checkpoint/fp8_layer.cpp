#include "quant/checkpoint/fp8_layer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "io/json.hpp"
#include "quant/checkpoint/layer.hpp"
#include "quant/formats/host.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::quant {
namespace {

using Shape = std::vector<std::int64_t>;

std::string text_of(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

bool is_one_number(const Shape& shape) { return std::ranges::count(shape, 1) == std::ssize(shape); }

/// The side of the blocks of a range, within a weight whose blocks have this `side`.
std::int64_t side_within(Range range, std::int64_t side) {
  const bool is_in_one_block = range.size() == 0 || range.begin / side == (range.end - 1) / side;
  return is_in_one_block ? side : std::gcd(range.begin, side);
}

}  // namespace

std::set<std::string> find_fp8_layers(const TensorFiles& files) {
  constexpr std::string_view suffix = ".weight";
  std::set<std::string> layers;
  for (const auto& [name, file] : files) {
    if (name.ends_with(suffix) && file->entry(std::string(name)).dtype.starts_with("F8_"))
      layers.emplace(name.substr(0, name.size() - suffix.size()));
  }
  return layers;
}

Fp8Layer::Fp8Layer(const std::string& name, const CheckpointConfig& config, const TensorFiles& files)
    : info_{.name = name},
      subject_(fmt::format("layer {} in {}", quote(name), files.at(name + ".weight")->path().string())),
      codes_(claim(files, {"weight"})),
      scales_(claim(files, {"weight_scale_inv", "weight_scale"})),
      input_scale_(claim(files, {"input_scale", "activation_scale"})) {
  const LayerScheme& layer_scheme = config.scheme_of(name);
  if (!config.is_quantized) reject("its weight is in FP8, but there is no config.json with a quantization_config");
  if (!layer_scheme.fp8) {
    const bool says_why = !layer_scheme.unsupported.empty();
    reject(fmt::format("its weight is in FP8, but {} {}", config.file,
                       says_why ? layer_scheme.refusal().value_or("") : "says otherwise"));
  }
  const Fp8Scheme& scheme = *layer_scheme.fp8;
  const Shape& shape = codes_.entry->shape;
  if (codes_.entry->dtype != "F8_E4M3")
    reject(fmt::format("weight is {}, but must be F8_E4M3", quote(codes_.entry->dtype)));
  if (shape.size() != 2 || std::ranges::count(shape, 0) > 0)
    reject(fmt::format("weight is {}, but must be [outputs, inputs], and not empty", text_of(shape)));
  info_.n = shape[0];
  info_.k = shape[1];
  if (scales_.file == nullptr) reject("its tensor weight_scale_inv or weight_scale is missing");
  check_scale_type(scales_, scheme);
  info_.block = find_block(scheme);
  if (input_scale_.file != nullptr) {
    check_scale_type(input_scale_, scheme);
    if (!is_one_number(input_scale_.entry->shape))
      reject(fmt::format("{} is {}, but must be one number", input_scale_.suffix, text_of(input_scale_.entry->shape)));
  }
  if (const Stored bias = claim(files, {"bias"}); bias.file != nullptr && bias.entry->shape != Shape{info_.n})
    reject(fmt::format("bias is {}, but must be [{}]", text_of(bias.entry->shape), info_.n));
  if (const std::optional<std::string> tensor = unknown_tensor(files, name, info_.tensors))
    reject(fmt::format("it has the tensor {}, which is not supported and may change its result", quote(*tensor)));
}

Fp8Weight Fp8Layer::read(const WeightPart& part) const {
  const Range outputs = part.outputs.value_or(Range{0, info_.n});
  const Range inputs = part.inputs.value_or(Range{0, info_.k});
  require_within(subject_, "outputs", outputs, info_.n);
  require_within(subject_, "inputs", inputs, info_.k);
  const Fp8Block stored = info_.block;
  Fp8Weight weight{
      outputs.size(), inputs.size(), {side_within(outputs, stored.outputs), side_within(inputs, stored.inputs)}};
  const auto* const codes = reinterpret_cast<const std::uint8_t*>(codes_.file->bytes(*codes_.entry).data());
  weight.codes.reserve(weight.n * weight.k);
  for (std::int64_t output = outputs.begin; output < outputs.end; ++output)
    weight.codes.insert(weight.codes.end(), codes + output * info_.k + inputs.begin,
                        codes + output * info_.k + inputs.end);
  const std::int64_t across = ceil_div(info_.k, stored.inputs);
  for (std::int64_t output = outputs.begin; output < outputs.end; output += weight.block.outputs) {
    for (std::int64_t input = inputs.begin; input < inputs.end; input += weight.block.inputs)
      weight.scales.push_back(scale_at(scales_, output / stored.outputs * across + input / stored.inputs));
  }
  if (input_scale_.file != nullptr) weight.input_scale = scale_at(input_scale_, 0);
  return weight;
}

Fp8Layer::Stored Fp8Layer::claim(const TensorFiles& files, std::initializer_list<const char*> suffixes) {
  Stored stored;
  for (const char* suffix : suffixes) {
    const std::string name = info_.name + '.' + suffix;
    const auto found = files.find(name);
    if (found == files.end()) continue;
    if (stored.file != nullptr) reject(fmt::format("it has both {} and {}", stored.suffix, suffix));
    stored = {suffix, found->second.get(), &found->second->entry(name)};
    info_.tensors.push_back(name);
  }
  return stored;
}

void Fp8Layer::reject(const std::string& why) const { fail(ErrorKind::file, "{}: {}", subject_, why); }

/// Without a block in the config, vLLM expects one scale, and transformers blocks of 128 by 128.
Fp8Block Fp8Layer::find_block(const Fp8Scheme& scheme) const {
  const Shape& shape = scales_.entry->shape;
  if (!scheme.block && is_one_number(shape)) return {info_.n, info_.k};
  if (!scheme.block && (shape == Shape{info_.n, 1} || shape == Shape{info_.n})) return {1, info_.k};
  const Fp8Block block = scheme.block.value_or(Fp8Block{});
  const Shape expected{ceil_div(info_.n, block.outputs), ceil_div(info_.k, block.inputs)};
  if (shape == expected && (scheme.block || scales_.suffix == "weight_scale_inv")) return block;
  reject(fmt::format("{} is {}, but a weight of [{}, {}] needs {}", scales_.suffix, text_of(shape), info_.n, info_.k,
                     scheme.block
                         ? fmt::format("{} for blocks of {} by {}", text_of(expected), block.outputs, block.inputs)
                         : "one scale, or one for each output, unless the config gives a block"));
}

void Fp8Layer::check_scale_type(const Stored& scales, const Fp8Scheme& scheme) const {
  const std::string& type = scales.entry->dtype;
  if (type != "F32" && type != "BF16" && type != "F16" && type != "F8_E8M0" &&
      (type != "U8" || !scheme.has_byte_scales))
    reject(fmt::format("{} is {}, but must be F32, BF16, F16 or F8_E8M0", scales.suffix, quote(type)));
}

/// A byte b of E8M0 is 2^(b - 127), but 255 is NaN.
float Fp8Layer::scale_at(const Stored& scales, std::int64_t index) const {
  const std::byte* const data = scales.file->bytes(*scales.entry).data();
  const std::string& type = scales.entry->dtype;
  float scale = 0;
  if (type == "F8_E8M0" || type == "U8") {
    const int exponent = std::to_integer<int>(data[index]);
    scale = exponent == 255 ? std::nanf("") : std::ldexp(1.0F, exponent - 127);
  } else {
    const DType narrow = type == "BF16" ? DType::bf16 : DType::f16;
    const DType dtype = type == "F32" ? DType::f32 : narrow;
    scale = load_element(data + index * size_of(dtype), dtype);
  }
  if (!std::isfinite(scale))
    reject(fmt::format("element {} of {} is {}, but must be finite", index, scales.suffix, scale));
  return scale;
}

}  // namespace tileweft::detail::quant
