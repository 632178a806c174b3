#include "tests/support/checkpoint_trial.hpp"

namespace tileweft::test {
namespace {

testing::AssertionResult reads(QuantFormat format, const std::string& settings) {
  const CheckpointTrial trial(format);
  trial.configure(settings);
  return trial.is_read();
}

testing::AssertionResult refuses_config(const std::string& settings, const std::string& words,
                                        QuantFormat format = QuantFormat::gptq) {
  const CheckpointTrial trial(format);
  trial.configure(settings);
  return trial.is_refused(words);
}

std::string gptq(const std::string& more) { return R"({"quant_method": "gptq", "group_size": 128, )" + more + "}"; }

std::string compressed(const std::string& weights, const std::string& more = "") {
  return R"({"quant_method": "compressed-tensors", )" + more +
         R"("config_groups": {"a": {"targets": ["Linear"], "weights": {)" + weights + "}}}}";
}

TEST(CheckpointConfig, ReadsEachSpellingOfAFormat) {
  EXPECT_TRUE(reads(QuantFormat::gptq, R"({"wbits": "4", "groupsize": 128.0, "desc_act": "False", "version": "0.7"})"));
  EXPECT_TRUE(reads(QuantFormat::gptq_v2, R"({"method": "GPTQ", "group_size": 128, "format": "GPTQ_V2"})"));
  EXPECT_TRUE(reads(QuantFormat::gptq_v2, gptq(R"("version": "gptq_v2")")));
  EXPECT_TRUE(reads(QuantFormat::awq, R"({"w_bit": 4, "q_group_size": 128, "zero_point": true, "version": "GEMM"})"));
  for (const auto& [packing, format] : {std::pair("auto_round", QuantFormat::gptq_v2),
                                        {"auto_round:gptqmodel", QuantFormat::gptq_v2},
                                        {"auto_round:auto_gptq", QuantFormat::gptq},
                                        {"auto_round:auto_awq", QuantFormat::awq}}) {
    EXPECT_TRUE(reads(format, R"({"quant_method": "auto-round", "group_size": 128, "packing_format": ")" +
                                  std::string(packing) + "\"}"));
  }
}

TEST(CheckpointConfig, IsFoundWhereverToolsPutIt) {
  const CheckpointTrial trial;
  const std::string settings = "{\r\n\"bits\": 4,\r\n\"group_size\": 128\r\n}\r\n";
  trial.folder.write("config.json", R"({"text_config": {"quantization_config": )" + settings + "}}");
  EXPECT_TRUE(trial.is_read());
  trial.folder.write("config.json", R"({"name": "\"NaN\\", "limit": [NaN, -Infinity, Infinity], "text_config": 3})");
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    trial.folder.write(name, "\xEF\xBB\xBF" + settings);
    EXPECT_TRUE(trial.is_read());
    trial.remove(name);
  }
}

TEST(CheckpointConfig, FilesAddToEachOtherAndMustAgree) {
  const CheckpointTrial trial(QuantFormat::gptq_v2);
  trial.folder.write("quantize_config.json", R"({"checkpoint_format": "gptq_v2"})");
  EXPECT_TRUE(trial.is_read());
  trial.configure(gptq(R"("format": "gptq")"));
  EXPECT_TRUE(trial.is_refused(R"(config.json, but checkpoint_format is "gptq_v2" in)"));
}

TEST(CheckpointConfig, RefusesOtherLayoutsByName) {
  EXPECT_TRUE(refuses_config(gptq(R"("bits": 3)"), "config.json gives 3 bits, and only 4 are supported"));
  EXPECT_TRUE(refuses_config(gptq(R"("is_marlin_format": true)"), R"("marlin" is not supported)"));
  EXPECT_TRUE(refuses_config(gptq(R"("checkpoint_format": "BitBLAS")"), R"("bitblas" is not supported)"));
  EXPECT_TRUE(refuses_config(gptq(R"("pack_dtype": "int16")"), R"(pack_dtype "int16")"));
  EXPECT_TRUE(refuses_config(R"({"w_bit": 4, "version": "GEMV_fast"})", R"("gemv_fast" is not supported)"));
  EXPECT_TRUE(refuses_config(R"({"quant_method": "awq", "backend": "llm-awq"})", R"("llm-awq" is not supported)"));
  EXPECT_TRUE(refuses_config(R"({"quant_method": "bitsandbytes"})", R"("bitsandbytes" is not supported)"));
  EXPECT_TRUE(refuses_config(R"({"quant_method": "auto-round", "packing_format": "mlx"})", R"("mlx" is not)"));
  EXPECT_TRUE(refuses_config(compressed("", R"("format": "marlin-24", )"), R"("marlin-24" is not supported)"));
  EXPECT_TRUE(refuses_config(compressed(R"("num_bits": 8)"), "gives 8 bits"));
  EXPECT_TRUE(refuses_config(compressed(R"("type": "float")"), R"(the type "float")"));
  EXPECT_TRUE(refuses_config(compressed(R"("strategy": "block")"), R"(the strategy "block")"));
}

TEST(CheckpointConfig, NamesWhatIsMalformed) {
  EXPECT_TRUE(refuses_config(gptq(R"("bits": 4.5)"), "config.json: bits is 4.5, but must be a whole number"));
  EXPECT_TRUE(refuses_config(gptq(R"("sym": "maybe")"), "must be true or false"));
  EXPECT_TRUE(refuses_config(gptq(R"("group_size": 64)"), R"(the key "group_size" appears twice)"));
  EXPECT_TRUE(refuses_config(gptq(R"("dynamic": [])"), "dynamic is [], but must be an object"));
  EXPECT_TRUE(refuses_config(gptq(R"("dynamic": {"+:(a": {}})"), R"(config.json: cannot read the pattern "(a")"));
  EXPECT_TRUE(refuses_config(R"({"bits": 4, "group_size": 0})", "group_size is 0"));
  EXPECT_TRUE(refuses_config("{\n\"bits\": 4,\n}", "config.json is not a JSON object: parse error at line 3"));
  EXPECT_TRUE(refuses_config(std::string(1'000'000, '['), "nested more than 64 deep"));
  EXPECT_TRUE(refuses_config("7", "is 7, but must be an object"));
  EXPECT_TRUE(refuses_config("{}", "neither quant_method nor bits"));
  const CheckpointTrial trial;
  trial.folder.write("config.json", std::string("\xFF\xFE{\0}\0", 6));
  EXPECT_TRUE(trial.is_refused("UTF-16"));
}

TEST(CheckpointConfig, MustAgreeWithTheTensors) {
  EXPECT_TRUE(
      refuses_config(R"({"bits": 4, "group_size": 64})", "has 2 groups, but 192 inputs with a group_size of 64"));
  EXPECT_TRUE(refuses_config(R"({"bits": 4})", "192 inputs in 2 groups leave their size in doubt"));
  EXPECT_TRUE(refuses_config(gptq(R"("desc_act": true)"), "g_idx is missing"));
  EXPECT_TRUE(reads(QuantFormat::gptq, gptq(R"("desc_act": true, "static_groups": true)")));
  EXPECT_TRUE(refuses_config(compressed(R"("group_size": 128, "actorder": "group")"), "weight_g_idx is missing",
                             QuantFormat::compressed_tensors));
  const CheckpointTrial shuffled(QuantFormat::gptq, {.k = 192, .act_order = true});
  shuffled.configure(R"({"bits": 4, "group_size": -1})");
  EXPECT_TRUE(shuffled.is_refused("has 2 groups, but 192 inputs with a group_size of -1"));
  shuffled.configure(R"({"bits": 4})");
  EXPECT_EQ(shuffled.open().layers()[0].group_size, 128);
}

TEST(CheckpointConfig, TheFirstOverrideThatMatchesWins) {
  const auto with = [](const std::string& overrides) { return R"({"bits": 8, "group_size": 32, )" + overrides + "}"; };
  const std::string right = R"({"bits": 4, "group_size": 128})";
  EXPECT_TRUE(reads(QuantFormat::gptq, with(R"("dynamic": {"-:layer": {}, "a\\.l": )" + right + R"(, "-:a": {}})")));
  EXPECT_TRUE(reads(QuantFormat::gptq, with(R"("extra_config": {"a.layer": )" + right + "}")));
  EXPECT_TRUE(reads(QuantFormat::gptq, with(R"("extra_config": {"a": {}, "x|lay": )" + right + "}")));
  EXPECT_TRUE(refuses_config(with(R"("dynamic": {"-:a": {}, "+:a": )" + right + "}"), "leaves it unquantised"));
  EXPECT_TRUE(refuses_config(gptq(R"("dynamic": {"+:.*layer$": {"bits": 2}})"), "gives 2 bits"));
}

TEST(CheckpointConfig, GroupsOfCompressedTensorsChooseTheirLayers) {
  const auto with = [](const std::string& target, const std::string& ignored) {
    return R"({"format": "mixed-precision", "ignore": [")" + ignored + R"("], "config_groups": {
        "a": {"targets": ["Linear"], "format": "float-quantized", "weights": {"num_bits": 8}},
        "b": {"targets": [")" +
           target + R"("], "format": "pack-quantized", "weights": {"group_size": 128, "symmetric": false}}}})";
  };
  constexpr QuantFormat format = QuantFormat::compressed_tensors;
  EXPECT_TRUE(reads(format, with("re:.*layer", "lm_head")));
  EXPECT_TRUE(reads(format, with("a.layer", "re:layer")));
  EXPECT_TRUE(refuses_config(with("re:b", "lm_head"), R"(the format "float-quantized")", format));
  EXPECT_TRUE(refuses_config(with("re:.*layer", "re:a"), "leaves it unquantised", format));
}

TEST(CheckpointConfig, ReadsAutoRoundOfAnyAge) {
  const auto with = [](const std::string& more) {
    return R"({"quant_method": "intel/auto-round", "bits": 4, "group_size": 128, "act_bits": 16, "act_sym": true, "iters": 200, "autoround_version": "0.4", )" +
           more + "}";
  };
  for (const auto& [backend, format] : {std::pair("auto_round:gptq:exllamav2", QuantFormat::gptq),
                                        {"gptq:triton", QuantFormat::gptq},
                                        {"auto_round:exllamav2", QuantFormat::gptq_v2},
                                        {"auto_round:awq:gemm", QuantFormat::awq}}) {
    const CheckpointTrial trial(format);
    trial.configure(with(R"("backend": ")" + std::string(backend) + "\""));
    EXPECT_EQ(trial.open().layers()[0].format, format);
    EXPECT_TRUE(trial.is_read());
    EXPECT_TRUE(reads(format, with(R"("backend": "auto")")));
    EXPECT_TRUE(reads(format, with(R"("sym": false)")));
  }
  EXPECT_TRUE(reads(QuantFormat::gptq_v2, with(R"("backend": "marlin", "packing_format": "auto_round")")));
  EXPECT_TRUE(refuses_config(with(R"("backend": "auto_gptq:marlin")"), R"(backend "auto_gptq:marlin" is not)"));
}

TEST(CheckpointConfig, RefusesByNameWhatWouldChangeTheResult) {
  for (const auto& [key, value, why] :
       {std::tuple("spinquant_config", R"({"r1": true, "r3": false, "r4": false})", "rotating"),
        {"rotation", R"("hadamard")", "rotating"},
        {"rotation_config", R"({"block_size": 32})", "rotating"},
        {"transform_config", R"({"config_groups": {"R4": {"apply": [{"location": "input"}]}}})", "rotating"},
        {"adapter", R"({"name": "lora", "rank": 32})", "adding an adapter"},
        {"act_bits", "8", "quantising activations"},
        {"activation", R"({"method": "fp8"})", "quantising activations"},
        {"kv_cache_scheme", R"({"num_bits": 8})", "keys and values"},
        {"static_kv_dtype", R"("fp8")", "keys and values"},
        {"sparsity_config", R"({"format": "sparse-24-bitmask"})", "sparse storage"},
        {"input_permutation", "true", "is unknown"}}) {
    const std::string setting = "\"" + std::string(key) + "\": " + value;
    EXPECT_TRUE(refuses_config(gptq(setting), why));
    EXPECT_TRUE(refuses_config(gptq(R"("dynamic": {"b": {)" + setting + "}}"), key));
    EXPECT_TRUE(refuses_config(compressed(setting), key, QuantFormat::compressed_tensors));
    const CheckpointTrial trial;
    trial.folder.write("quantize_config.json", "{" + setting + "}");
    EXPECT_TRUE(trial.is_refused(R"(quantize_config.json sets ")" + std::string(key)));
  }
  const CheckpointTrial trial;
  trial.folder.write("config.json", R"({"rotation_config": {"block_size": 32}})");
  EXPECT_TRUE(trial.is_refused("rotating"));

  const auto with_group = [](const std::string& group) {
    return R"({"config_groups": {"a": {"targets": ["Linear"], "input_activations": {"num_bits": 8})" + group + "}}}";
  };
  EXPECT_TRUE(refuses_config(with_group(R"(, "weights": {})"), "input_activations", QuantFormat::compressed_tensors));
  EXPECT_TRUE(refuses_config(with_group(""), "input_activations", QuantFormat::compressed_tensors));
  EXPECT_TRUE(
      refuses_config(compressed(R"("group_size": 128)"), "calls it symmetric", QuantFormat::compressed_tensors));
}

TEST(CheckpointConfig, PassesOverWhatChangesNothing) {
  for (const char* settings :
       {R"("a": null, "b": false, "c": {}, "d": [], "e": "", "f": 0, "_comment": "x", "calibration_set": "c4")",
        R"("damp_percent": 0.1, "true_sequential": true, "exllama_config": {"version": 1}, "use_exllama": true)",
        R"("sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}, "adapter": null)",
        R"("transform_config": {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}})",
        R"("spinquant_config": {"r1": true, "online_r1_rotation": false, "r2": true, "r3": false, "r4": false})"}) {
    EXPECT_TRUE(reads(QuantFormat::gptq, gptq(settings))) << settings;
  }
}

}  // namespace
}  // namespace tileweft::test
