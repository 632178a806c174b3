#include "io/safetensors.hpp"
#include "quant/formats/weight.hpp"
#include "tests/support/checkpoint_trial.hpp"

namespace tileweft::test {
namespace {

const std::string keys = "model.layers.0.self_attn.k_proj";

struct Fixture {
  std::string name;
  QuantFormat format;
  bool symmetric;
  bool act_order;
};

void expect_own_weights(const Fixture& fixture) {
  SCOPED_TRACE(fixture.name);
  const Checkpoint checkpoint(fixtures / fixture.name);
  const detail::SafetensorsFile expected(fixtures / (fixture.name + ".safetensors"));
  int compared = 0;
  for (const LayerInfo& layer : checkpoint.layers()) {
    if (!expected.contains(layer.name)) continue;
    const ConstTensor theirs = expected.tensor(layer.name);
    const QuantizedWeight weight = checkpoint.weight(layer.name);
    const Array ours(Device::cpu(), theirs.dtype, {layer.n, layer.k});
    dequantize(weight, ours.view());
    EXPECT_EQ(values_of(ours), values_of(Array::copy_of(theirs, Device::cpu(), theirs.dtype)));
    EXPECT_EQ(std::tuple(layer.format, weight.data().zeros.empty(), layer.act_order),
              std::tuple(fixture.format, fixture.symmetric, fixture.act_order));
    ++compared;
  }
  EXPECT_EQ(compared, 2);
  const ConstTensor bias = checkpoint.bias(keys).value_or(ConstTensor());
  EXPECT_EQ(values_of(Array::copy_of(bias, Device::cpu(), bias.dtype)).at(16), 0.25);
  EXPECT_EQ(checkpoint.tensor("model.embed_tokens.weight").sizes, (Dims{16, 64}));
}

TEST(RealCheckpoints, DecodeToWhatTheirOwnToolsGive) {
  expect_own_weights({"gptqmodel-act-order", QuantFormat::gptq, false, true});
  expect_own_weights({"gptqmodel-v2-dynamic", QuantFormat::gptq_v2, false, false});
  expect_own_weights({"auto-round-symmetric", QuantFormat::gptq, true, false});
  expect_own_weights({"auto-round-asymmetric", QuantFormat::gptq_v2, false, false});
  expect_own_weights({"auto-round-awq", QuantFormat::awq, false, false});
  expect_own_weights({"compressed-tensors-asymmetric", QuantFormat::compressed_tensors, false, false});
  expect_own_weights({"compressed-tensors-channel", QuantFormat::compressed_tensors, true, false});
  expect_own_weights({"compressed-tensors-act-order", QuantFormat::compressed_tensors, true, true});
}

TEST(RealCheckpoints, AZeroOfZeroFromGptqModelNeedsTheBorrow) {
  const auto read = [](GptqZeros reading) {
    return Checkpoint(fixtures / "gptqmodel-act-order", {reading}).weight(keys);
  };
  EXPECT_EQ(values_of(read(GptqZeros::borrow)), values_of(read(GptqZeros::automatic)));
  EXPECT_NE(values_of(read(GptqZeros::wrap)), values_of(read(GptqZeros::automatic)));
}

TEST(RealCheckpoints, AutoRoundWritesNegativeScales) {
  EXPECT_THAT(Checkpoint(fixtures / "auto-round-symmetric").weight(keys).data().scales,
              testing::Contains(testing::Lt(0)));
}

TEST(RealCheckpoints, OverridesApplyToTheirLayers) {
  const Checkpoint checkpoint(fixtures / "gptqmodel-v2-dynamic");
  std::map<std::string, LayerInfo> layers;
  for (const LayerInfo& layer : checkpoint.layers()) layers[layer.name.substr(layer.name.rfind('.') + 1)] = layer;
  EXPECT_EQ(layers.at("q_proj").group_size, 32);
  EXPECT_EQ(layers.at("k_proj").group_size, 64);
  EXPECT_FALSE(layers.contains("v_proj"));
  EXPECT_THAT(layers.at("o_proj").refusal, testing::Optional(testing::HasSubstr("8 bits")));
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.weight(layers.at("o_proj").name); }, "8 bits", ErrorKind::file));
}

}  // namespace
}  // namespace tileweft::test
