#include "quant/checkpoint/fp8_config.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/args/arguments.hpp"

namespace tileweft::detail::quant {
namespace {

/// Early releases of compressed-tensors wrote it as text, such as "128x128".
std::optional<Fp8Block> block_of(const Settings& settings, const char* key) {
  const Json& value = settings.raw(key);
  if (value.empty()) return std::nullopt;
  Json sides = value;
  if (value.is_string()) {
    std::string list = "[" + value.get<std::string>() + "]";
    std::ranges::replace(list, 'x', ',');
    std::ranges::replace(list, 'X', ',');
    if (list.size() < 32) sides = Json::parse(list, nullptr, false);
  }
  const auto is_side = [](const Json& side) { return side.is_number_integer() && side >= 1 && side <= max_extent; };
  if (!sides.is_array() || sides.size() != 2 || !std::ranges::all_of(sides, is_side)) {
    fail(ErrorKind::file, "{}: {} is {}, but must be two positive whole numbers", settings.place(), key,
         quote_value(value));
  }
  return Fp8Block{sides[0], sides[1]};
}

/// Throws unless the setting is unset, or one of `words`.
void require_one_of(const Settings& settings, const char* key, std::initializer_list<std::string_view> words) {
  const std::optional<std::string> word = settings.word({key});
  if (word && std::ranges::count(words, *word) == 0)
    fail(ErrorKind::file, "{}: {} {} is not supported; it must be {}", settings.place(), key, quote(*word),
         fmt::join(words, " or "));
}

bool is_fp8(const Settings& numbers) {
  return numbers.word({"type"}) == "float" && numbers.integer({"num_bits"}).value_or(8) == 8 &&
         numbers.flag({"symmetric"}).value_or(true);
}

}  // namespace

Fp8Scheme read_fp8_method(const Settings& settings) {
  require_one_of(settings, "fmt", {"e4m3"});
  require_one_of(settings, "activation_scheme", {"dynamic", "static"});
  require_one_of(settings, "scale_fmt", {"float", "ue8m0"});
  require_one_of(settings, "expert_dtype", {"fp8"});
  return {block_of(settings, "weight_block_size"), settings.word({"scale_fmt"}) == "ue8m0"};
}

std::optional<Fp8Scheme> read_fp8_group(const Settings& group, const Settings& weights) {
  const Json& inputs = group.raw("input_activations");
  const std::string strategy =
      weights.word({"strategy"}).value_or(weights.raw("group_size").is_null() ? "tensor" : "group");
  if (!is_fp8(weights) || !group.raw("output_activations").empty() ||
      (!inputs.empty() && !is_fp8(group.nested("input_activations", inputs))))
    return std::nullopt;
  if (strategy == "tensor" || strategy == "channel") return Fp8Scheme{};
  if (strategy != "block") return std::nullopt;
  const std::optional<Fp8Block> block = block_of(weights, "block_structure");
  if (!block) fail(ErrorKind::file, "{} has the strategy \"block\", but no block_structure", weights.place());
  return Fp8Scheme{block};
}

}  // namespace tileweft::detail::quant
