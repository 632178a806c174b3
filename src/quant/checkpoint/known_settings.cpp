#include "quant/checkpoint/known_settings.hpp"

#include <algorithm>
#include <set>

#include "runtime/fail.hpp"

namespace tileweft::detail::quant {
namespace {

using Keys = std::set<std::string_view>;

/// Those that the config reader acts on.
bool is_read(std::string_view key, SettingsLevel level) {
  static const Keys of_model{"backend",
                             "checkpoint_format",
                             "config_groups",
                             "dynamic",
                             "extra_config",
                             "format",
                             "ignore",
                             "is_marlin_format",
                             "meta",
                             "method",
                             "model_file_base_name",
                             "packing_format",
                             "quant_method",
                             "version"};
  static const Keys of_layer{"act_order", "actorder",  "bits",       "data_type",    "desc_act",      "group_size",
                             "groupsize", "num_bits",  "pack_dtype", "q_group_size", "static_groups", "strategy",
                             "sym",       "symmetric", "type",       "w_bit",        "wbits",         "zero_point"};
  static const Keys of_group{"format", "input_activations", "output_activations", "targets", "weights"};
  static const Keys of_fp8_model{"activation_scheme",  "expert_dtype", "fmt",       "method",
                                 "modules_to_convert", "quant_method", "scale_fmt", "weight_block_size"};
  static const Keys of_fp8_weights{"block_structure", "num_bits", "strategy", "symmetric", "type"};
  if (level == SettingsLevel::fp8_model) return of_fp8_model.contains(key);
  if (level == SettingsLevel::fp8_weights) return of_fp8_weights.contains(key);
  if (level == SettingsLevel::group) return of_group.contains(key);
  return of_layer.contains(key) || (level == SettingsLevel::model && of_model.contains(key));
}

/// Those that GPTQModel, AutoGPTQ, AutoAWQ, transformers, optimum, auto-round, Neural Compressor and compressed-tensors
/// write, and that leave the meaning of the stored tensors alone.
bool is_harmless(std::string_view key) {
  static const Keys keys{
      // How the codes were chosen.
      "act_group_aware", "alg_ext", "amp", "apply_clip", "batch_size", "block_size", "blocksize", "cache_block_outputs",
      "clip", "damp", "damp_auto_increment", "damp_percent", "dataset", "disable_opt_rtn", "duo_scaling",
      "enable_alg_ext", "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "failsafe",
      "fallback", "foem", "gptaq", "gradient_accumulate_steps", "hessian", "hyb_act", "iters", "lr", "minmax_lr",
      "model_free", "model_seqlen", "mse", "n_samples", "nsamples", "num_samples", "observer", "observer_kwargs",
      "pad_token_id", "percdamp", "seed", "seq_len", "seqlen", "tokenizer", "train_bs", "true_sequential",
      "use_mse_search", "use_quant_input", "v2", "v2_alpha", "v2_memory_device",
      // Which layers were quantised, and to what types. The tensors show both.
      "block_name_to_quantize", "fixed_by_user", "ignored_layers", "in_blocks", "inside_layer_modules", "lm_head",
      "llm_int8_skip_modules", "module_name_preceding_first_block", "modules_in_block_to_quantize",
      "modules_to_not_convert", "outside_layer_modules", "quant_block_list", "quant_lm_head", "scale_dtype",
      "supported_types", "to_quant_block_names", "zp_dtype",
      // The quantiser's use of its machine.
      "device", "layer_wise", "low_cpu_mem_usage", "low_gpu_mem_usage", "offload_to_disk", "offload_to_disk_path",
      "pack_impl", "parallel_packing",
      // Which kernels another library is to use.
      "compute_dtype", "dequantize", "disable_exllama", "disable_exllamav2", "do_fuse", "exllama_config",
      "fuse_max_seq_len", "max_input_length", "modules_to_fuse", "run_compressed", "runtime_format", "use_cuda_fp16",
      "use_exllama", "use_optimized_inference", "use_triton",
      // These only describe what `act_bits`, `static_attention_dtype` and `static_kv_dtype` turn on.
      "act_data_type", "act_dynamic", "act_group_size", "act_sym", "static_attention_granularity",
      "static_kv_granularity",
      // Records.
      "COMPATIBLE_WITH_AUTOGPTQ", "author", "base_model", "comment", "comments", "date", "remark", "remarks",
      "created_by", "description", "global_compression_ratio", "license", "model_name_or_path", "note", "notes",
      "producer", "provider", "quantization_status", "quantized_by", "quantizer", "uri", "url"};
  return keys.contains(key) || key.starts_with('_') || key.starts_with("calib") || key.ends_with("_version");
}

bool is_off(const Json& value) {
  return value.empty() || value == false || value == 0 ||
         (value.is_string() && value.get_ref<const std::string&>().empty());
}

const Json& member(const Json& object, const char* key) {
  static const Json unset;
  return object.contains(key) ? object[key] : unset;
}

/// compressed-tensors folds a transform into the weights if it applies to a weight, and otherwise runs it on the fly.
bool transforms_only_weights(const Json& config) {
  const Json& groups = member(config, "config_groups");
  return groups.is_object() && std::ranges::all_of(groups, [](const Json& group) {
           const Json& uses = member(group, "apply");
           return uses.is_array() && std::ranges::all_of(uses, [](const Json& use) {
                    return member(use, "location") == "weight_input" || member(use, "location") == "weight_output";
                  });
         });
}

/// Of SpinQuant's rotations, R2 is always folded into the weights, R1 may be, and R3 and R4 run on the fly.
bool spins_only_weights(const Json& config) {
  return (member(config, "r1") == false || member(config, "online_r1_rotation") == false) &&
         member(config, "r3") == false && member(config, "r4") == false;
}

/// Whether a setting that often asks for more than the weights does not do so here.
bool is_idle(std::string_view key, const Json& value) {
  if (key == "act_bits") return value.is_number() && value >= 16;
  if (key == "pack_method") return value == "reorder";  // Quark's name for the order of AWQ's codes.
  if (key == "sparsity_config") return member(value, "format") == "dense";
  if (key == "transform_config") return transforms_only_weights(value);
  return key == "spinquant_config" && spins_only_weights(value);
}

[[noreturn]] void refuse(const std::string& place, std::string_view key, const Json& value) {
  const auto has = [&](std::string_view part) { return key.find(part) != std::string_view::npos; };
  std::string_view why =
      "it is unknown and may change the result; if it only records how the model was made, remove it";
  if (has("rotation") || has("spinquant") || has("transform") || has("hadamard")) {
    why = "rotating activations at run time is not supported";
  } else if (has("adapter") || has("lora") || has("eora")) {
    why = "adding an adapter to the quantised weights is not supported";
  } else if (has("kv_") || has("static_attention")) {
    why = "quantising attention's keys and values is not supported";
  } else if (has("activation") || key == "act_bits") {
    why = "quantising activations is not supported";
  } else if (has("sparsity")) {
    why = "sparse storage is not supported";
  }
  fail(ErrorKind::file, "{} sets {} to {}, but {}", place, quote(key), quote_value(value), why);
}

}  // namespace

void require_known_settings(const Settings& settings, SettingsLevel level) {
  for (const auto& [place, object] : settings.sources()) {
    for (const auto& [key, value] : object->get_ref<const Json::object_t&>()) {
      if (!is_read(key, level) && !is_harmless(key) && !is_off(value) && !is_idle(key, value))
        refuse(place, key, value);
    }
  }
}

void require_no_rotation(const Settings& model) {
  for (const char* key : {"rotation_config", "spinquant_config"}) {
    if (const Json& value = model.raw(key); !is_off(value) && !is_idle(key, value)) refuse(model.place(), key, value);
  }
}

}  // namespace tileweft::detail::quant
