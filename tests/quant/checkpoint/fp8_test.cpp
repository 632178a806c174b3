#include <gmock/gmock.h>

#include <cmath>

#include "io/safetensors.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/numbers.hpp"
#include "tests/support/checkpoint_trial.hpp"

namespace tileweft::test {
namespace {

using testing::ElementsAre;
using Floats = std::vector<float>;

float value_at(const Fp8Weight& weight, std::int64_t n, std::int64_t k) {
  const int code = weight.codes.at(n * weight.k + k);
  const int exponent = code / 8 % 16;
  const auto magnitude = static_cast<float>(std::ldexp(code % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10));
  const std::int64_t across = detail::ceil_div(weight.k, weight.block.inputs);
  return (code < 128 ? magnitude : -magnitude) *
         weight.scales.at(n / weight.block.outputs * across + k / weight.block.inputs);
}

/// A folder with one layer of [N, K], "a", in blocks of 128 by 128.
struct Fp8Trial {
  explicit Fp8Trial(std::int64_t n = 130, std::int64_t k = 100) {
    std::vector<std::uint8_t> codes(n * k);
    for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = i % 127;
    const std::vector blocks{detail::ceil_div(n, 128), detail::ceil_div(k, 128)};
    Floats scales(blocks[0] * blocks[1]);
    for (std::size_t i = 0; i < scales.size(); ++i) scales[i] = 0.3F + 0.4F * static_cast<float>(i);
    tensors = {{"a.weight", StoredTensor::of("F8_E4M3", {n, k}, codes)},
               {"a.weight_scale_inv", StoredTensor::of("F32", blocks, scales)}};
  }

  [[nodiscard]] Checkpoint open() const {
    folder.write("model.safetensors", file_of(tensors));
    folder.write("config.json", R"({"quantization_config": )" + settings + "}");
    return Checkpoint(folder.path(""));
  }
  [[nodiscard]] Fp8Weight read() const { return open().fp8_weight("a"); }
  [[nodiscard]] testing::AssertionResult is_refused(const std::string& words) const {
    return refuses([&] { static_cast<void>(read()); }, words, ErrorKind::file);
  }

  std::string settings =
      R"({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]})";
  StoredTensors tensors;
  Scratch folder;
};

std::string float_quantized(const std::string& weights, const std::string& more = "") {
  return R"({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"g": {"targets": ["Linear"], )" +
         more + R"("weights": {"num_bits": 8, "type": "float", )" + weights + "}}}}";
}

TEST(Fp8Checkpoint, DecodesAsCompressedTensorsDoes) {
  const std::string layer = "model.layers.0.mlp.down_proj";
  for (const auto& [name, block] :
       {std::pair("fp8-tensor", Fp8Block{64, 96}), {"fp8-channel", {1, 96}}, {"fp8-block", {16, 32}}}) {
    const Checkpoint checkpoint(fixtures / name);
    EXPECT_TRUE(checkpoint.layers().empty());
    EXPECT_EQ(checkpoint.fp8_layers().size(), 7);
    EXPECT_TRUE(checkpoint.bias("model.layers.0.self_attn.k_proj") && !checkpoint.bias(layer));
    const Fp8Weight weight = checkpoint.fp8_weight(layer);
    EXPECT_EQ(weight.block, block);
    EXPECT_EQ(weight.input_scale, block.outputs == 64 ? std::optional(1.0F / 64) : std::nullopt);
    const detail::SafetensorsFile file(fixtures / (std::string(name) + ".safetensors"));
    const auto* const expected = static_cast<const std::byte*>(file.tensor(layer).data);
    ASSERT_EQ(weight.codes.size(), 64 * 96);
    for (std::int64_t i = 0; i < weight.n * weight.k; ++i)
      ASSERT_EQ(detail::rounded(value_at(weight, i / 96, i % 96), DType::bf16),
                detail::load_element(expected + 2 * i, DType::bf16))
          << name;
  }
}

TEST(Fp8Checkpoint, UsesTheScalesAsStored) {
  Fp8Trial trial;
  EXPECT_THAT(trial.read().scales, ElementsAre(0.3F, 0.3F + 0.4F));
  EXPECT_EQ(value_at(trial.read(), 0, 0x38), 0.3F);
  trial.tensors["a.weight_scale_inv"] = StoredTensor::of("F8_E8M0", {2, 1}, std::vector<std::uint8_t>{128, 0});
  EXPECT_THAT(trial.read().scales, ElementsAre(2, 0x1p-127F));
  trial.tensors["a.weight_scale_inv"].dtype = "U8";
  EXPECT_TRUE(trial.is_refused(R"(weight_scale_inv is "U8")"));
  trial.settings = R"({"quant_method": "FP8", "scale_fmt": "UE8M0"})";
  EXPECT_THAT(trial.read().scales, ElementsAre(2, 0x1p-127F));
}

TEST(Fp8Checkpoint, FindsTheBlockFromTheScalesIfTheConfigHasNone) {
  Fp8Trial trial;
  trial.settings = R"({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]})";
  EXPECT_EQ(trial.read().block, Fp8Block());
  trial.tensors.erase("a.weight_scale_inv");
  trial.tensors["a.input_scale"] = StoredTensor::of("F32", {}, Floats{4});
  for (const auto& [shape, outputs] :
       {std::pair(std::vector<std::int64_t>{}, 130), {{1}, 130}, {{130}, 1}, {{130, 1}, 1}}) {
    trial.tensors["a.weight_scale"] = StoredTensor::of("F32", shape, Floats(130 / outputs, 2));
    EXPECT_EQ(trial.read().block, (Fp8Block{outputs, 100}));
    EXPECT_EQ(trial.read().input_scale, 4);
  }
  trial.tensors["a.weight_scale"] = StoredTensor::of("F32", {2, 1}, Floats(2));
  EXPECT_TRUE(trial.is_refused("one scale, or one for each output"));
  trial.settings = float_quantized(R"("strategy": "block", "block_structure": "128x128")");
  EXPECT_EQ(trial.read().block, Fp8Block());
}

TEST(Fp8Checkpoint, AnyPartHasTheValuesOfTheWhole) {
  const Checkpoint checkpoint = Fp8Trial(576, 384).open();
  const Fp8Weight whole = checkpoint.fp8_weight("a");
  EXPECT_EQ(checkpoint.fp8_weight("a", {.inputs = Range{192, 384}}).block, (Fp8Block{128, 64}));
  Dice dice(0);
  for (int round = 0; round < 40; ++round) {
    const auto any_range = [&](int size) {
      const int begin = dice.between(0, size) / dice.pick({1, 32}) * dice.pick({1, 1, 32}) % size;
      return Range{begin, dice.between(begin, size)};
    };
    const Range outputs = any_range(576);
    const Range inputs = any_range(384);
    const Fp8Weight part = checkpoint.fp8_weight("a", {outputs, inputs});
    ASSERT_EQ(std::ssize(part.scales),
              detail::ceil_div(part.n, part.block.outputs) * detail::ceil_div(part.k, part.block.inputs));
    int wrong = 0;
    for (std::int64_t i = 0; i < outputs.size() * inputs.size(); ++i)
      wrong += value_at(part, i / part.k, i % part.k) ==
                       value_at(whole, outputs.begin + i / part.k, inputs.begin + i % part.k)
                   ? 0
                   : 1;
    ASSERT_EQ(wrong, 0) << round;
  }
  EXPECT_TRUE(refuses([&] { static_cast<void>(checkpoint.fp8_weight("a", {Range{0, 577}})); }, "outputs"));
}

TEST(Fp8Checkpoint, NamesWhatIsWrongWithALayer) {
  const auto refuses_with = [](const std::string& name, const StoredTensor& tensor, const std::string& words) {
    Fp8Trial trial;
    trial.tensors[name] = tensor;
    if (tensor.dtype.empty()) trial.tensors.erase(name);
    return trial.is_refused(words);
  };
  const std::string scales = "a.weight_scale_inv";
  const StoredTensor one = StoredTensor::of("F32", {1}, Floats{1});
  EXPECT_TRUE(refuses_with(scales, StoredTensor::of("F32", {2, 1}, Floats{1, std::nanf("")}),
                           "element 1 of weight_scale_inv is nan"));
  EXPECT_TRUE(refuses_with(scales, StoredTensor::of("F8_E8M0", {2, 1}, std::vector<std::uint8_t>{255, 1}), "is nan"));
  EXPECT_TRUE(refuses_with(scales, StoredTensor::of("F32", {1, 2}, Floats(2)),
                           "is [1, 2], but a weight of [130, 100] needs [2, 1]"));
  EXPECT_TRUE(refuses_with(scales, {}, "weight_scale is missing"));
  EXPECT_TRUE(refuses_with("a.weight_scale", one, "both weight_scale_inv and weight_scale"));
  EXPECT_TRUE(refuses_with("a.weight_zero_point", one, R"(the tensor "a.weight_zero_point")"));
  EXPECT_TRUE(refuses_with("a.bias", one, "bias is [1], but must be [130]"));
  EXPECT_TRUE(refuses_with("a.input_scale", StoredTensor::of("F32", {2}, Floats(2)), "must be one number"));
  EXPECT_TRUE(refuses_with("a.weight", StoredTensor::of("F8_E5M2", {1, 1}, std::vector<char>(1)), "must be F8_E4M3"));
  EXPECT_TRUE(
      refuses_with("a.weight", StoredTensor::of("F8_E4M3", {1}, std::vector<char>(1)), "must be [outputs, inputs]"));
  const Checkpoint checkpoint = Fp8Trial().open();
  EXPECT_TRUE(refuses([&] { static_cast<void>(checkpoint.weight("a")); }, "is in FP8", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { static_cast<void>(checkpoint.fp8_weight("b")); }, "no layer", ErrorKind::file));
}

TEST(Fp8Checkpoint, NamesWhatIsWrongWithAConfig) {
  const auto fp8 = [](const std::string& more) { return R"({"quant_method": "fp8", )" + more + "}"; };
  for (const auto& [settings, words] :
       {std::pair(fp8(R"("fmt": "e5m2")"), R"("e5m2" is not supported)"),
        {fp8(R"("weight_block_size": [128, 0])"), "two positive whole numbers"},
        {fp8(R"("weight_block_size": "big")"), "two positive whole numbers"},
        {fp8(R"("expert_dtype": "fp4")"), R"("fp4" is not supported)"},
        {fp8(R"("rotation": true)"), "rotating"},
        {float_quantized(R"("strategy": "block")"), "no block_structure"},
        {float_quantized(R"("strategy": "group", "group_size": 32)"), "not supported"},
        {float_quantized(R"("symmetric": false)"), "not supported"},
        {float_quantized(R"("strategy": "channel")", R"("input_activations": {"type": "int"}, )"), "input_activations"},
        {R"({"ignore": ["a"], )" + float_quantized(R"("strategy": "tensor")").substr(1), "says otherwise"},
        {"null", "there is no config.json with a quantization_config"}}) {
    Fp8Trial trial;
    trial.settings = settings;
    EXPECT_TRUE(trial.is_refused(words)) << settings;
  }
}

}  // namespace
}  // namespace tileweft::test
