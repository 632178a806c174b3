#include "w4a16/checkpoint_config.hpp"

#include <algorithm>
#include <list>

#include "io/settings.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

namespace fs = std::filesystem;

/// Tools repeat their settings in several files, and older ones leave some out of each, so all are read together.
std::optional<Settings> find_settings(const fs::path& folder, std::list<Json>& documents) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    fail(ErrorKind::file, "cannot read the checkpoint {}: {}", folder.string(),
         error ? error.message() : "it is not a folder");
  }
  std::vector<Settings::Source> sources;
  if (const fs::path path = folder / "config.json"; fs::exists(fs::symlink_status(path, error))) {
    const Json& model = documents.emplace_back(read_object(path));
    for (const char* place : {"/quantization_config", "/text_config/quantization_config", "/compression_config"}) {
      const Json::json_pointer pointer(place);
      if (sources.empty() && model.contains(pointer) && !model[pointer].is_null()) {
        sources.push_back({path.string(), &model[pointer]});
      }
    }
  }
  for (const char* name : {"quantize_config.json", "quant_config.json", "quantization_config.json"}) {
    if (const fs::path path = folder / name; fs::exists(fs::symlink_status(path, error))) {
      sources.push_back({path.string(), &documents.emplace_back(read_object(path))});
    }
  }
  if (sources.empty()) return std::nullopt;
  return Settings(std::move(sources));
}

[[noreturn]] void refuse(const Settings& settings, std::string_view key, const std::string& value,
                         std::string_view supported) {
  fail(ErrorKind::file, "{}: {} {} is not supported; it must be {}", settings.place(), key, quote(value), supported);
}

Settings nested(const Settings& outer, const std::string& key, const Json& object) {
  return Settings({{fmt::format("{} at {}", outer.place(), quote(key)), &object}});
}

/// The oldest configs name no method.
std::string method_of(const Settings& settings) {
  if (const std::optional<std::string> method = settings.word({"quant_method", "method"})) return *method;
  if (!settings.raw("config_groups").is_null()) return "compressed-tensors";
  if (!settings.integer({"bits", "w_bit", "wbits"})) {
    fail(ErrorKind::file, "{} gives neither quant_method nor bits", settings.place());
  }
  const bool is_awq = settings.word({"version", "format"}).value_or("").starts_with("gem") ||
                      (settings.flag({"zero_point"}) && !settings.flag({"desc_act"}));
  return is_awq ? "awq" : "gptq";
}

QuantFormat gptq_format(const Settings& settings) {
  std::string format = settings.word({"checkpoint_format", "format"}).value_or("");
  // The older key may instead hold the release of the tool that wrote it.
  if (const std::string version = settings.word({"version"}).value_or(""); format.empty()) {
    format = version.find_first_not_of("v0123456789.") == std::string::npos ? "gptq" : version;
  }
  if (settings.flag({"is_marlin_format"}).value_or(false)) format = "marlin";
  if (format != "gptq" && format != "gptq_v2") refuse(settings, "the format", format, "gptq or gptq_v2");
  return format == "gptq" ? QuantFormat::gptq : QuantFormat::gptq_v2;
}

/// GPTQModel signs its configs, under `meta`.
bool is_from_gptqmodel(const Settings& settings) {
  const Json& meta = settings.raw("meta");
  if (!meta.is_object() || !meta.contains("quantizer")) return false;
  // A lone value iterates as a list of itself.
  return std::ranges::any_of(meta["quantizer"], [](const Json& tool) {
    return tool.is_string() && tool.get_ref<const std::string&>().starts_with("gptqmodel:");
  });
}

QuantFormat awq_format(const Settings& settings) {
  std::string format = settings.word({"version", "checkpoint_format", "format"}).value_or("gemm");
  if (settings.word({"backend"}) == "llm-awq") format = "llm-awq";
  if (format != "gemm") refuse(settings, "the format", format, "gemm");
  return QuantFormat::awq;
}

QuantFormat auto_round_format(const Settings& settings) {
  const std::string packing = settings.word({"packing_format"}).value_or("");
  if (packing == "auto_round:auto_gptq" || packing == "auto_round:gptq") return QuantFormat::gptq;
  if (packing == "auto_round:auto_awq" || packing == "auto_round:awq") return QuantFormat::awq;
  if (packing == "auto_round:gptqmodel" || packing == "auto_round") return QuantFormat::gptq_v2;
  refuse(settings, "packing_format", packing, "auto_round, alone or with :auto_gptq, :gptqmodel or :auto_awq");
}

/// `scheme`, with whatever `settings` say instead.
LayerScheme overridden(LayerScheme scheme, const Settings& settings) {
  scheme.bits = settings.integer({"bits", "w_bit", "wbits", "num_bits"}).value_or(scheme.bits);
  if (const std::optional<std::int64_t> size = settings.integer({"group_size", "q_group_size", "groupsize"})) {
    if (*size < 1 && *size != -1) {
      fail(ErrorKind::file, "{}: group_size is {}, but must be positive, or -1 for the whole row", settings.place(),
           *size);
    }
    scheme.group_size = size;
  }
  if (const std::optional<bool> zero_point = settings.flag({"zero_point"})) scheme.symmetric = !*zero_point;
  if (const std::optional<bool> symmetric = settings.flag({"sym", "symmetric"})) scheme.symmetric = symmetric;
  scheme.needs_g_idx = settings.flag({"desc_act", "act_order"}).value_or(scheme.needs_g_idx) &&
                       !settings.flag({"static_groups"}).value_or(false);
  if (const std::optional<std::string> type = settings.word({"data_type", "type"})) {
    scheme.unsupported = type->starts_with("int") ? "" : fmt::format("the type {}", quote(*type));
  }
  if (const std::string word = settings.word({"pack_dtype"}).value_or("int32"); !word.ends_with("int32")) {
    scheme.unsupported = fmt::format("pack_dtype {}", quote(word));
  }
  return scheme;
}

void add_pattern(CheckpointConfig& config, const std::string& text, const LayerScheme& scheme) {
  try {
    config.by_pattern.emplace_back(Pattern(text), scheme);
  } catch (const Error& error) {
    fail(ErrorKind::file, "{}: {}", config.file, error.what());
  }
}

/// GPTQModel's `dynamic` and auto-round's `extra_config`.
void read_overrides(const Settings& settings, CheckpointConfig& config) {
  config.otherwise = overridden({}, settings);
  for (const auto& [key, value] : settings.object("dynamic")) {
    const bool skips = key.starts_with("-:");
    add_pattern(config, key.substr(skips || key.starts_with("+:") ? 2 : 0),
                skips ? LayerScheme{.quantized = false} : overridden(config.otherwise, nested(settings, key, value)));
  }
  for (const auto& [key, value] : settings.object("extra_config")) {
    const LayerScheme scheme = overridden(config.otherwise, nested(settings, key, value));
    if (key.find_first_of("*+?^$|([\\") == std::string::npos) {
      config.by_name.emplace(key, scheme);
    } else {
      add_pattern(config, fmt::format(".*(?:{})", key), scheme);  // These may match anywhere in a name.
    }
  }
}

LayerScheme group_scheme(const Settings& group, const std::string& default_format) {
  if (group.raw("weights").is_null()) return {.quantized = false};
  const Settings weights = nested(group, "weights", group.raw("weights"));
  LayerScheme scheme = overridden({.symmetric = true}, weights);
  const std::string strategy = weights.word({"strategy"}).value_or("group");
  if (strategy == "channel") scheme.group_size = -1;
  if (strategy != "channel" && strategy != "group")
    scheme.unsupported = fmt::format("the strategy {}", quote(strategy));
  const std::string order = weights.word({"actorder"}).value_or("");
  scheme.needs_g_idx = order == "group" || order == "dynamic" || order == "true";
  if (const std::string format = group.word({"format"}).value_or(default_format); format != "pack-quantized") {
    scheme.unsupported = fmt::format("the format {}", quote(format));
  }
  return scheme;
}

/// The config of compressed-tensors: groups, each with targets that are names, patterns or classes of module.
void read_config_groups(const Settings& settings, CheckpointConfig& config) {
  const std::string format = settings.word({"format"}).value_or("pack-quantized");
  if (format != "pack-quantized" && format != "mixed-precision")
    refuse(settings, "the format", format, "pack-quantized");
  const auto add = [&](const std::string& target, const LayerScheme& scheme) {
    if (target.starts_with("re:")) return add_pattern(config, target.substr(3), scheme);
    config.by_name.emplace(target, scheme);
  };
  for (const std::string& target : settings.strings("ignore")) add(target, {.quantized = false});
  const Json::object_t& groups = settings.object("config_groups");
  if (groups.empty()) fail(ErrorKind::file, "{} has no config_groups", settings.place());
  config.otherwise = {.quantized = false};
  for (const auto& [key, value] : groups) {
    const Settings group = nested(settings, key, value);
    const LayerScheme scheme = group_scheme(group, format);
    for (const std::string& target : group.strings("targets")) {
      // A file does not record the class of a module, so a layer that nothing names is taken to be a Linear.
      if (target == "Linear") {
        config.otherwise = scheme;
      } else {
        add(target, scheme);
      }
    }
    if (groups.size() == 1) config.otherwise = scheme;
  }
}

}  // namespace

std::optional<std::string> LayerScheme::refusal() const {
  if (!unsupported.empty()) return fmt::format("gives {}, which is not supported", unsupported);
  if (bits != 4) return fmt::format("gives {} bits, and only 4 are supported", bits);
  return std::nullopt;
}

const LayerScheme& CheckpointConfig::scheme_of(const std::string& layer) const {
  if (const auto named = by_name.find(layer); named != by_name.end()) return named->second;
  try {
    const auto rule = std::ranges::find_if(by_pattern, [&](const auto& pair) { return pair.first.matches(layer); });
    return rule == by_pattern.end() ? otherwise : rule->second;
  } catch (const Error& error) {
    fail(ErrorKind::file, "{}: for layer {}, {}", file, quote(layer), error.what());
  }
}

std::optional<CheckpointConfig> read_checkpoint_config(const fs::path& folder) {
  std::list<Json> documents;
  const std::optional<Settings> found = find_settings(folder, documents);
  if (!found) return std::nullopt;
  const Settings& settings = *found;
  CheckpointConfig config{.file = settings.place()};
  std::string method = method_of(settings);
  std::ranges::replace(method, '_', '-');
  if (method == "compressed-tensors") {
    config.format = QuantFormat::compressed_tensors;
    read_config_groups(settings, config);
  } else if (method == "gptq" || method == "awq") {
    config.format = method == "gptq" ? gptq_format(settings) : awq_format(settings);
    read_overrides(settings, config);
  } else if (method.ends_with("auto-round")) {
    config.format = auto_round_format(settings);
    read_overrides(settings, config);
  } else {
    refuse(settings, "quant_method", method_of(settings), "gptq, awq, compressed-tensors or auto-round");
  }

  if (method.ends_with("auto-round") || is_from_gptqmodel(settings)) config.zeros = GptqZeros::borrow;

  // A few layers of another kind leave the rest of use. If all are, say so at once.
  const auto is_readable = [](const auto& rule) { return rule.second.quantized && !rule.second.refusal(); };
  const std::optional<std::string> refusal = config.otherwise.refusal();
  if (refusal && std::ranges::none_of(config.by_name, is_readable) &&
      std::ranges::none_of(config.by_pattern, is_readable)) {
    fail(ErrorKind::file, "{} {}", config.file, *refusal);
  }

  if (const Json& name = settings.raw("model_file_base_name"); name.is_string()) config.base_name = name;
  for (const char* key : {"transform_config", "rotation_config", "rotation"}) {
    if (settings.raw(key).empty()) continue;
    config.warnings.push_back(
        fmt::format("{} has a {}; a layer whose inputs must be rotated at run time needs that done by the caller",
                    config.file, key));
  }
  return config;
}

}  // namespace tileweft::detail
