#include "quant/checkpoint/config.hpp"

#include <algorithm>
#include <array>
#include <list>
#include <sstream>

#include "io/settings.hpp"
#include "quant/checkpoint/known_settings.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::quant {
namespace {

namespace fs = std::filesystem;

/// Tools repeat their settings in several files, and older ones leave some out of each, so all are read together.
std::optional<Settings> find_settings(const fs::path& folder, std::list<Json>& documents, CheckpointConfig& config) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    fail(ErrorKind::file, "cannot read the checkpoint {}: {}", folder.string(),
         error ? error.message() : "it is not a folder");
  }
  std::vector<Settings::Source> sources;
  if (const fs::path path = folder / "config.json"; fs::exists(fs::symlink_status(path, error))) {
    const Json& model = documents.emplace_back(read_object(path));
    const Settings top({{path.string(), &model}});
    require_no_rotation(top);
    if (const Json& name = top.raw("transformers_weights"); name.is_string()) config.hints.weights_name = name;
    for (const char* place : {"/quantization_config", "/text_config/quantization_config", "/compression_config"}) {
      const Json::json_pointer pointer(place);
      if (!model.contains(pointer) || model[pointer].is_null()) continue;
      sources.push_back({path.string(), &model[pointer]});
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

/// Nothing if the config names none.
std::optional<QuantFormat> gptq_format(const Settings& settings) {
  std::string format = settings.word({"checkpoint_format", "format"}).value_or("");
  // The older key may instead hold the release of the tool that wrote it.
  if (const std::string version = settings.word({"version"}).value_or(""); format.empty()) {
    format = version.find_first_not_of("v0123456789.") == std::string::npos ? "" : version;
  }
  if (settings.flag({"is_marlin_format"}).value_or(false)) format = "marlin";
  if (format.empty()) return std::nullopt;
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

/// Before 0.5, auto-round named a kernel in `backend`, as in "auto_round:gptq:exllamav2", and the layout was that
/// kernel's. Nothing if the config names no layout.
std::optional<QuantFormat> auto_round_format(const Settings& settings) {
  const char* key = settings.word({"packing_format"}) ? "packing_format" : "backend";
  const std::string name = settings.word({key}).value_or("auto");
  if (name == "auto") return std::nullopt;
  constexpr std::array kernels{"auto_round", "auto-round", "autoround", "cuda",  "exllamav1", "exllamav2", "gemm",
                               "gptqmodel",  "hpu",        "qbits",     "torch", "triton",    "tritonv2"};
  QuantFormat format = QuantFormat::gptq_v2;
  std::istringstream parts(name + ':');
  for (std::string part; std::getline(parts, part, ':');) {
    if (part.ends_with("awq")) {
      format = QuantFormat::awq;
    } else if (part.ends_with("gptq") || part.ends_with("_zp")) {
      format = QuantFormat::gptq;
    } else if (std::ranges::count(kernels, part) == 0) {
      refuse(settings, key, name, "auto_round, alone or with :auto_gptq, :gptqmodel or :auto_awq");
    }
  }
  return format;
}

bool is_auto_round(const Settings& settings) {
  const std::string method = method_of(settings);
  return method.ends_with("auto-round") || method.ends_with("auto_round");
}

/// Nothing if the config leaves it to the tensors.
std::optional<QuantFormat> format_of(const Settings& settings) {
  const std::string method = method_of(settings);
  if (method == "compressed-tensors" || method == "compressed_tensors") return QuantFormat::compressed_tensors;
  if (method == "gptq") return gptq_format(settings);
  if (method == "awq") return awq_format(settings);
  if (is_auto_round(settings)) return auto_round_format(settings);
  refuse(settings, "quant_method", method, "gptq, awq, compressed-tensors, auto-round or fp8");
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
  // These two are compressed-tensors'.
  const std::string strategy = settings.word({"strategy"}).value_or("group");
  if (strategy == "channel") scheme.group_size = -1;
  if (strategy != "channel" && strategy != "group")
    scheme.unsupported = fmt::format("the strategy {}", quote(strategy));
  if (const std::optional<std::string> order = settings.word({"actorder"})) {
    scheme.needs_g_idx = order == "group" || order == "dynamic" || order == "true";
  }
  return scheme;
}

/// Gathers the schemes that a config gives to some of its layers.
struct Rules {
  void add_name(const std::string& name, const LayerScheme& scheme) {
    count();
    config.by_name.emplace(name, scheme);
  }

  void add_pattern(std::string text, const LayerScheme& scheme) {
    count();
    patterns.push_back(std::move(text));
    config.by_pattern.push_back(scheme);
  }

  void count() const {
    constexpr std::size_t most = 100'000;
    if (config.by_name.size() + patterns.size() < most) return;
    fail(ErrorKind::file, "{} has more than {} names and patterns of layers", config.file, most);
  }

  void finish() {
    try {
      config.patterns = PatternList(std::move(patterns));
    } catch (const Error& error) {
      fail(ErrorKind::file, "{}: {}", config.file, error.what());
    }
  }

  CheckpointConfig& config;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  std::vector<std::string> patterns = {};
};

/// GPTQModel's `dynamic` and auto-round's `extra_config`.
void read_overrides(const Settings& settings, Rules& rules) {
  const LayerScheme& otherwise = rules.config.otherwise = overridden({}, settings);
  const auto scheme_at = [&](const std::string& key, const Json& value) {
    const Settings own = settings.nested(key, value);
    require_known_settings(own, SettingsLevel::layer);
    return overridden(otherwise, own);
  };
  for (const auto& [key, value] : settings.object("dynamic")) {
    const bool skips = key.starts_with("-:");
    rules.add_pattern(key.substr(skips || key.starts_with("+:") ? 2 : 0),
                      skips ? LayerScheme{.quantized = false} : scheme_at(key, value));
  }
  for (const auto& [key, value] : settings.object("extra_config")) {
    if (key.find_first_of("*+?^$|([\\") == std::string::npos) {
      rules.add_name(key, scheme_at(key, value));
    } else {
      rules.add_pattern(fmt::format(".*(?:{})", key), scheme_at(key, value));  // These may match anywhere in a name.
    }
  }
}

/// The formats of compressed-tensors in which a weight may be in FP8.
bool holds_bytes(std::string_view format) { return format == "float-quantized" || format == "naive-quantized"; }

LayerScheme group_scheme(const Settings& group, const std::string& default_format) {
  require_known_settings(group, SettingsLevel::group);
  const char* activations = group.raw("input_activations").empty() ? "output_activations" : "input_activations";
  const bool quantizes_activations = !group.raw(activations).empty();
  if (group.raw("weights").is_null()) {
    if (!quantizes_activations) return {.quantized = false};
    fail(ErrorKind::file, "{} sets {}, but quantising activations is not supported", group.place(), activations);
  }
  const Settings weights = group.nested("weights", group.raw("weights"));
  const std::string format = group.word({"format"}).value_or(default_format);
  if (const std::optional<Fp8Scheme> fp8 = holds_bytes(format) ? read_fp8_group(group, weights) : std::nullopt) {
    require_known_settings(weights, SettingsLevel::fp8_weights);
    return {.bits = 8, .fp8 = fp8};
  }
  require_known_settings(weights, SettingsLevel::layer);
  LayerScheme scheme = overridden({.symmetric = true}, weights);
  if (quantizes_activations) scheme.unsupported = fmt::format("a quantisation of its {}", activations);
  // In a format of bytes, the weights' own settings say better what is not supported.
  if (format != "pack-quantized" && (scheme.unsupported.empty() || !holds_bytes(format)))
    scheme.unsupported = fmt::format("the format {}", quote(format));
  return scheme;
}

/// The config of compressed-tensors: groups, each with targets that are names, patterns or classes of module.
void read_config_groups(const Settings& settings, Rules& rules) {
  const std::string format = settings.word({"format"}).value_or("pack-quantized");
  if (format != "pack-quantized" && format != "mixed-precision" && !holds_bytes(format))
    refuse(settings, "the format", format, "pack-quantized or float-quantized");
  rules.config.has_only_fp8 = holds_bytes(format);
  const auto add = [&](const std::string& target, const LayerScheme& scheme) {
    if (target.starts_with("re:")) return rules.add_pattern(target.substr(3), scheme);
    rules.add_name(target, scheme);
  };
  for (const std::string& target : settings.strings("ignore")) add(target, {.quantized = false});
  const Json::object_t& groups = settings.object("config_groups");
  if (groups.empty()) fail(ErrorKind::file, "{} has no config_groups", settings.place());
  LayerScheme& otherwise = rules.config.otherwise = {.quantized = false};
  for (const auto& [key, value] : groups) {
    const Settings group = settings.nested(key, value);
    const LayerScheme scheme = group_scheme(group, format);
    for (const std::string& target : group.strings("targets")) {
      // A file does not record the class of a module, so a layer that nothing names is taken to be a Linear.
      if (target == "Linear") {
        otherwise = scheme;
      } else {
        add(target, scheme);
      }
    }
    if (groups.size() == 1) otherwise = scheme;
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
    const std::optional<std::size_t> rule = patterns.first_match(layer);
    return rule ? by_pattern[*rule] : otherwise;
  } catch (const Error& error) {
    fail(ErrorKind::file, "{}: for layer {}, {}", file, quote(layer), error.what());
  }
}

CheckpointConfig read_checkpoint_config(const fs::path& folder) {
  CheckpointConfig config;
  std::list<Json> documents;
  const std::optional<Settings> found = find_settings(folder, documents, config);
  if (!found) return config;
  const Settings& settings = *found;
  config.is_quantized = true;
  config.file = settings.place();
  if (const Json& name = settings.raw("model_file_base_name"); name.is_string()) config.hints.base_name = name;

  if (method_of(settings) == "fp8") {
    config.has_only_fp8 = true;
    config.otherwise = {.bits = 8, .fp8 = read_fp8_method(settings)};
    require_known_settings(settings, SettingsLevel::fp8_model);
    return config;
  }
  const std::optional<QuantFormat> format = format_of(settings);
  config.format = format.value_or(QuantFormat::gptq);
  config.names_format = format.has_value();
  config.may_be_awq = !format && is_auto_round(settings);
  // Releases of auto-round that wrote no packing_format packed the zeros with AutoGPTQ's code.
  config.borrows = is_from_gptqmodel(settings) || settings.word({"packing_format"}).has_value();

  Rules rules{config};
  if (format == QuantFormat::compressed_tensors) {
    read_config_groups(settings, rules);
  } else {
    read_overrides(settings, rules);
  }
  rules.finish();

  // A few layers of another kind leave the rest of use. If all are, say so at once.
  const auto is_readable = [](const LayerScheme& scheme) {
    return scheme.fp8 || (scheme.quantized && !scheme.refusal());
  };
  const std::optional<std::string> refusal = config.otherwise.refusal();
  if (refusal && !config.otherwise.fp8 && std::ranges::none_of(config.by_pattern, is_readable) &&
      std::ranges::none_of(config.by_name, [&](const auto& rule) { return is_readable(rule.second); })) {
    fail(ErrorKind::file, "{} {}", config.file, *refusal);
  }
  require_known_settings(settings, SettingsLevel::model);
  return config;
}

}  // namespace tileweft::detail::quant
