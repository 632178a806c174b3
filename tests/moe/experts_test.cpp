#include <gtest/gtest.h>

#include "cpu/tiles.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/experts_trial.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(Experts);

TEST_P(Experts, TakeAnySizesStridesAndOptions) {
  for (int seed = 0; seed < (gpu_is_emulated() ? 24 : 100); ++seed) {
    Dice dice(seed);
    ExpertsSpec spec = any_experts_spec(dice, seed % 2 == 0 ? 4 : 100);
    if (dice.between(0, 3) == 0) {
      spec.options.first_expert = dice.between(0, 3);
      spec.options.all_experts = spec.experts + 4;
    }
    EXPECT_TRUE(runs_right(PlacedExperts(spec, device()), dice.pick({0, 2}))) << seed;
  }
}

TEST_P(Experts, EveryPathIsRight) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const int tokens : {1, 70}) {
      for (const Layout layout : {Layout::row_major, Layout::column_major}) {
        const ExpertsOptions options =
            (dtype == DType::f16) == (layout == Layout::row_major) ? gpt_oss_gating : ExpertsOptions{};
        const PlacedExperts layer({tokens, 72, 136, 3, 2, dtype, std::nullopt, true, true, options, 0, {}, {layout}},
                                  device());
        EXPECT_TRUE(runs_right(layer, 2)) << tokens;
      }
    }
  }
}

TEST_P(Experts, SweepLongRowsAndManySlotsOfOneToken) {
  EXPECT_TRUE(
      runs_right(PlacedExperts({.tokens = 1, .hidden = 1288, .intermediate = 8, .experts = 2, .top_k = 2}, device())));
  EXPECT_TRUE(
      runs_right(PlacedExperts({.tokens = 2, .hidden = 8, .intermediate = 520, .experts = 9, .top_k = 5}, device())));
  for (const int tokens : {1, 3}) EXPECT_TRUE(runs_right(PlacedExperts({tokens, 8, 8, 40, 32}, device())));
}

TEST_P(Experts, TakeFewTokensWithAnyWeightsOf4Bits) {
  for (int seed = 0; seed < 24; ++seed) {
    Dice dice(seed);
    ExpertsSpec spec = any_experts_spec(dice, 3);
    spec.hidden = 8 * dice.between(1, seed % 4 == 0 ? 200 : 40);
    spec.intermediate = 8 * dice.between(1, seed % 4 == 1 ? 200 : 40);
    spec.tokens_storage = {.margin = 64};
    spec.options.gating = Gating::interleaved;
    spec.quantized = seed % 3 == 0 ? WeightSpec{.group_size = 32, .is_e2m1 = true} : any_weight_spec(dice);
    spec.quantized->batched = true;
    spec.quantized->act_order = false;
    const PlacedExperts layer(spec, device());
    std::vector<int> ids(spec.tokens * spec.top_k);
    for (int& id : ids) id = dice.between(0, spec.experts - (seed % 5 == 0 ? 0 : 1));
    set_ids(layer, ids);
    ASSERT_TRUE(runs_right(layer, dice.pick({0, 1}))) << "seed " << seed;
  }
}

TEST_P(Experts, SortManySlotsAmongManyExperts) {
  std::vector<int> ids(2400);
  for (int slot = 0; slot < std::ssize(ids); ++slot) ids[slot] = slot * slot % 7 * 99;
  const PlacedExperts layer({.tokens = 600, .hidden = 8, .intermediate = 8, .experts = 600, .top_k = 4}, device());
  set_ids(layer, ids);
  for (const int sm_limit : {0, 1}) EXPECT_TRUE(runs_right(layer, sm_limit));
}

TEST_P(Experts, SumSeveralPiecesAtOnce) {
  EXPECT_TRUE(runs_right(
      PlacedExperts({.tokens = 90, .hidden = 520, .intermediate = 8, .experts = 2, .top_k = 1}, device()), 1));
}

TEST_P(Experts, SumMoreSlotsThanAWarpHasLanes) {
  const PlacedExperts layer({.tokens = 1, .hidden = 264, .intermediate = 8, .experts = 1, .top_k = 1}, device());
  const auto result = [&](const std::vector<float>& weights) {
    const std::vector<int> ids(weights.size());
    const Dims sizes{1, std::ssize(ids)};
    const Array placed_ids = copy_on(device(), {ids.data(), DType::i32, Device::cpu(), sizes});
    const Array placed_weights = copy_on(device(), {weights.data(), DType::f32, Device::cpu(), sizes});
    experts(layer.x.view(), {placed_ids.view(), placed_weights.view()}, layer.expert_weights(), layer.y.view());
    return values_of(layer.y);
  };
  std::vector<float> weights(43);
  weights[0] = 4;
  const std::vector<float> expected = result(weights);
  weights[0] = weights[31] = weights[32] = weights[42] = 1;
  EXPECT_EQ(result(weights), expected);
  EXPECT_NE(expected, std::vector<float>(264));
}

// With so few SMs, the second GEMM reads most experts' rows before the first has ended.
TEST_P(Experts, HandEarlyRowsToTheSecondGemm) {
  for (const auto& how : {std::optional<WeightSpec>(), std::optional(WeightSpec{.batched = true})}) {
    for (const int tokens : {40, 200}) {
      const ExpertsOptions options{.gating = how ? Gating::interleaved : Gating::halves};
      EXPECT_TRUE(
          runs_right(PlacedExperts({tokens, 64, 72, 8, 2, DType::bf16, how, false, false, options}, device()), 2))
          << tokens;
    }
  }
}

TEST_P(Experts, GiveNanOnlyToATokenWithAnInvalidId) {
  for (const Layout layout : {Layout::row_major, Layout::column_major}) {
    const PlacedExperts layer(
        {.tokens = 5, .hidden = 16, .intermediate = 8, .experts = 3, .top_k = 2, .weights_storage = {layout}},
        device());
    set_ids(layer, {0, 0, 3, 1, 2, 1, 1, -1, INT_MIN, INT_MAX});
    EXPECT_TRUE(runs_right(layer));
    const std::vector<float> y = values_of(layer.y);
    for (int i = 0; i < 80; ++i) EXPECT_EQ(std::isnan(y[i]), i / 16 != 0 && i / 16 != 2);
  }
}

TEST_P(Experts, GiveZerosIfAllOfATokensExpertsAreElsewhere) {
  for (const int tokens : {1, 70}) {
    const PlacedExperts layer({.tokens = tokens,
                               .hidden = 16,
                               .intermediate = 8,
                               .experts = 2,
                               .top_k = 2,
                               .has_biases = true,
                               .options = {.all_experts = 4}},
                              device());
    set_ids(layer, std::vector(2 * std::size_t{70}, 3));
    layer.weights.poison();
    EXPECT_TRUE(runs_right(layer));
    EXPECT_EQ(values_of(layer.y), std::vector<float>(16 * std::size_t(tokens)));
  }
}

TEST_P(Experts, TakeShardsOfAnyWidth) {
  for (const int intermediate : {176, 360}) {
    for (const auto& how : {std::optional<WeightSpec>(), std::optional(WeightSpec{.group_size = 32, .is_e2m1 = true})})
      EXPECT_TRUE(runs_right(
          PlacedExperts({70, 16, intermediate, 2, 1, DType::bf16, how, true, false, gpt_oss_gating}, device())));
  }
}

TEST_P(Experts, RepeatBitForBitUnderAnyLimitOfSms) {
  const PlacedExperts layer({.tokens = 150, .hidden = 136, .intermediate = 72, .experts = 4, .top_k = 3, .skew = 100},
                            device());
  EXPECT_TRUE(runs_right(layer));
  const std::string first = bytes_of(layer.y);
  layer.y.poison();
  layer.run({nullptr, {}, 2});
  EXPECT_EQ(bytes_of(layer.y), first);
}

TEST(ExpertsVerification, RejectsZerosAndADroppedSlot) {
  const PlacedExperts layer({.tokens = 4, .hidden = 64, .intermediate = 64, .experts = 8, .top_k = 8}, Device::cpu());
  auto* const weights = static_cast<float*>(layer.weights.view().data);
  const std::vector<float> right(weights, weights + 32);
  for (const int dropped : {1, 32}) {
    std::fill_n(weights + 32 - dropped, dropped, 0);
    layer.run();
    std::ranges::copy(right, weights);
    EXPECT_FALSE(layer.verify().passed());
  }
}

TEST_P(Experts, RefuseBadArguments) {
  const PlacedExperts layer({.tokens = 2, .hidden = 16, .intermediate = 4, .experts = 3}, device());
  const auto refuse = [&](const ExpertWeights& weights, const ExpertsOptions& options, const std::string& words) {
    return refuses([&] { experts(layer.x.view(), layer.routes(), weights, layer.y.view(), options); }, words);
  };
  const ExpertWeights weights = layer.expert_weights();
  EXPECT_TRUE(refuse({weights.down, weights.down}, {}, "gate_up is [3, 16, 4]"));
  EXPECT_TRUE(refuse({weights.gate_up, weights.gate_up}, {}, "down is [3, 8, 16], but must be [3, 16, 4]"));
  EXPECT_TRUE(refuse({weights.gate_up, weights.down, layer.x.view()}, {}, "gate_up_bias is [2, 16]"));
  EXPECT_TRUE(refuse(weights, {.gating = Gating::none}, "gating must be"));
  EXPECT_TRUE(refuse(weights, {.limit = 0}, "limit is 0"));
  EXPECT_TRUE(refuse(weights, {.first_expert = 2, .all_experts = 4}, "experts 2 to 4"));
  EXPECT_TRUE(refuses([&] { experts(layer.x.view(), layer.routes(), weights, layer.x.view()); }, "y overlaps x"));
  EXPECT_TRUE(refuses([&] { experts_backward(layer.x.view(), layer.routes(), weights, {layer.y.view()}, {}); },
                      "factors must hold"));
}

/// Every gradient of a layer, in f32, in the order of `ExpertsGradients`.
std::vector<Array> gradients_of(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                                ExpertsOptions options, const ConstTensor& dy, const ExpertsSpec& spec) {
  const std::int64_t outputs = 2 * spec.intermediate;
  const Array factors = poisoned(x.device, x.dtype, {spec.tokens * spec.top_k, outputs}, spec.tokens_storage);
  const Array y(x.device, x.dtype, x.sizes);
  options.factors = factors.view();
  experts(x, routes, weights, y.view(), options);
  std::vector<Array> found;
  const auto add = [&](const Dims& sizes) {
    return found.emplace_back(poisoned(x.device, DType::f32, sizes, spec.weights_storage)).view();
  };
  experts_backward(x, routes, weights,
                   {dy, add(x.sizes), add(routes.ids.sizes), add({spec.experts, outputs, spec.hidden}),
                    add({spec.experts, spec.hidden, spec.intermediate}), add({spec.experts, outputs}),
                    add({spec.experts, spec.hidden})},
                   options);
  return found;
}

/// The tests in Python compare the CPU's gradients with those of PyTorch's autograd.
void expect_gradients_of_the_cpu(const ExpertsSpec& spec, Device device, const std::vector<int>& ids = {}) {
  std::vector<std::vector<Array>> gradients;
  for (const Device each : {device, Device::cpu()}) {
    const PlacedExperts layer(spec, each);
    if (!ids.empty()) set_ids(layer, ids);
    gradients.push_back(
        gradients_of(layer.x.view(), layer.routes(), layer.expert_weights(), spec.options, layer.x.view(), spec));
  }
  for (std::size_t i = 0; i < gradients[0].size(); ++i) {
    const std::vector<float> expected = values_of(gradients[1][i]);
    EXPECT_TRUE(is_near(gradients[0][i], {expected.begin(), expected.end()}, 4 * rounding_share(spec.dtype)))
        << "gradient " << i;
  }
}

using ExpertsOnGpu = OnGpu;

TEST_F(ExpertsOnGpu, EveryGradientIsRight) {
  for (int seed = 0; seed < (gpu_is_emulated() ? 6 : 60); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    ExpertsSpec spec = any_experts_spec(dice, 60);
    // At a corner, the slope would depend on a factor's last bit.
    if (spec.options.activation == Activation::relu || seed > 3) spec.options.activation = Activation::silu;
    if (seed > 3) spec.options.limit = ExpertsOptions().limit;
    expect_gradients_of_the_cpu(spec, gpu);
  }
}

TEST_F(ExpertsOnGpu, GiveEmptyExpertsGradientsOfZero) {
  const ExpertsSpec spec{.tokens = 5,
                         .hidden = 16,
                         .intermediate = 8,
                         .experts = 4,
                         .top_k = 2,
                         .has_biases = true,
                         .options = {.all_experts = 5}};
  expect_gradients_of_the_cpu(spec, gpu, {0, 2, 0, 2, 0, 2, 0, 4, 0, 5});
}

}  // namespace
}  // namespace tileweft::test
