#include "quant/packing/packing.hpp"

#include "tests/support/w4a16_trial.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using namespace detail::quant;

double bits_each(const QuantizedWeight& weight) {
  return 8 * static_cast<double>(PackedWeight(weight, Device::cpu()).bytes()) /
         static_cast<double>(weight.data().n * weight.data().k);
}

TEST(Packing, LosesNothing) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const GemmSpec spec = dice.gemm_spec(200, 900);
    WeightSpec how = any_weight_spec(dice);
    how.scale_dtype = dice.pick({DType::f16, DType::bf16});
    const QuantizedWeight weight = random_weight(spec, how).shard_rows({dice.flip() ? 0 : spec.k / 3, spec.k});
    const QuantizedWeight copy = PackedWeight(weight, Device::cpu()).unpack();
    const auto fields = [](const WeightData& data) {
      return std::tie(data.scale_dtype, data.codes, data.scales, data.zeros, data.group_of);
    };
    ASSERT_TRUE(copy.sizes() == weight.sizes() && fields(copy.data()) == fields(weight.data())) << seed;
  }
}

TEST(Packing, RoundsScalesOfF32ToTheNearerType) {
  WeightData data = random_weight({.n = 8, .k = 256}, {.scale_dtype = DType::f32}).data();
  EXPECT_EQ(packed_scale_type(data), Half::f16);
  data.scales[5] = 1e-8F;
  EXPECT_EQ(packed_scale_type(data), Half::f16);
  for (float& scale : data.scales) scale *= 1e-6F;
  EXPECT_EQ(packed_scale_type(data), Half::bf16);
}

TEST(Packing, FractionalZerosSurviveAnExportBesideScalesOfBf16) {
  const QuantizedWeight weight =
      random_weight({.n = 8, .k = 256}, {.zeros = Zeros::fractions, .scale_dtype = DType::bf16});
  const QuantizedWeight copy = PackedWeight(QuantizedWeight(weight.tensors()), Device::cpu()).unpack();
  EXPECT_EQ(copy.data().zeros, weight.data().zeros);
  EXPECT_EQ(copy.data().scales, weight.data().scales);
}

TEST(Packing, TakesFewBits) {
  constexpr GemmSpec spec{.n = 1280, .k = 8192};
  EXPECT_LT(bits_each(random_weight(spec, {})), 4.16);
  EXPECT_LT(bits_each(random_weight(spec, {128, Zeros::fractions, true})), 4.3);
  EXPECT_LT(bits_each(random_weight(spec, {32})), 4.55);
}

TEST(Packing, GathersOnlyIfAGroupChangesInside32Inputs) {
  const QuantizedWeight weight = random_weight({.n = 1, .k = 1024}, {});
  const auto gathers = [&](Range inputs) {
    return PackedWeight(weight.shard_rows(inputs), Device::cpu()).data().layout.gathers;
  };
  EXPECT_FALSE(gathers({96, 999}));
  EXPECT_FALSE(gathers({5, 100}));
  EXPECT_TRUE(gathers({16, 999}));
}

TEST(Packing, PadsAnActOrderRowShardLittle) {
  const QuantizedWeight whole = random_weight({.n = 1, .k = 28672}, {.act_order = true});
  EXPECT_LE(PackedWeight(whole.shard_rows({0, 3584}), Device::cpu()).data().layout.steps, 33);
}

}  // namespace
}  // namespace tileweft::test
