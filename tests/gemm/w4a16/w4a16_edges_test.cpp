// Faults that users of other 4-bit kernels have met. Faults in reading formats are tested in tests/quant/.

#include <gmock/gmock.h>

#include <cmath>
#include <set>
#include <thread>

#include "quant/formats/weight.hpp"
#include "runtime/numbers.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tools/harness/gemm/sharded_w4a16.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using namespace detail::quant;

TILEWEFT_SUITE_FROM_TIER(W4a16Edges, sm70);
using W4a16Streams = OnGpuFrom<Tier::sm70>;

/// x times a GPTQ weight of 8 outputs, whose words and scales are all the same.
std::vector<float> uniform_product(Device device, QuantFormat format, std::uint32_t codes, std::uint32_t zeros,
                                   float scale, std::vector<float> x) {
  const auto k = std::ssize(x);
  const auto everywhere = [](const void* value, DType dtype, const Dims& sizes) {
    return ConstTensor(value, dtype, Device::cpu(), sizes, {0, 0});
  };
  const PackedWeight weight(
      QuantizedWeight({format, everywhere(&codes, DType::i32, {k / 8, 8}), everywhere(&scale, DType::f32, {1, 8}),
                       everywhere(&zeros, DType::i32, {1, 1}), std::nullopt, std::nullopt, std::nullopt,
                       format == QuantFormat::gptq ? GptqZeros::borrow : GptqZeros::as_stored}),
      device);
  const Array y(device, DType::f32, {1, 8});
  w4a16_gemm(Array::copy_of({x.data(), DType::f32, Device::cpu(), {1, k}}, device, DType::f16).view(), weight,
             y.view());
  return values_of(y);
}

TEST_P(W4a16Edges, BothVersionsOfGptqHaveTheirOwnZeros) {
  const std::vector ones(128, 1.0F);
  EXPECT_THAT(uniform_product(device(), QuantFormat::gptq, 0x88888888, 0x77777777, 1, ones), testing::Each(0));
  EXPECT_THAT(uniform_product(device(), QuantFormat::gptq_v2, 0x88888888, 0x88888888, 1, ones), testing::Each(0));
  EXPECT_THAT(uniform_product(device(), QuantFormat::gptq_v2, 0x88888888, 0x77777777, 1, ones), testing::Each(128));
}

TEST_P(W4a16Edges, ALargeScaleOverflowsNeitherAWeightOfZeroNorThePadding) {
  EXPECT_THAT(uniform_product(device(), QuantFormat::gptq_v2, ~0U, ~0U, 5000, std::vector(40, 1.0F)), testing::Each(0));
}

TEST_P(W4a16Edges, KMayEndInsideAGroupOrAStep) {
  for (const auto& [k, group_size] : {std::pair{192, 64}, {192, 128}, {1, 128}, {0, 128}, {4304, 128}})
    EXPECT_TRUE(W4Trial({.m = 3, .n = 64, .k = k, .bias = true}, {group_size}, device()).runs_right());
}

TEST_P(W4a16Edges, NarrowOutputsKeepToTheirMemory) {
  for (const int n : {0, 1, 8, 32, 48, 72})
    EXPECT_TRUE(W4Trial({.m = 9, .n = n, .k = 256}, WeightSpec{}, device(), {.d = {.line_padding = 8, .margin = 64}})
                    .runs_right());
}

TEST_P(W4a16Edges, NanBesideAStridedInputIsNeverRead) {
  for (const int m : {3, 130}) {
    for (const int k : {512, 504})
      EXPECT_TRUE(
          W4Trial({.m = m, .n = 64, .k = k}, WeightSpec{}, device(), {.a = {.line_padding = 576 - k}}).runs_right());
  }
}

TEST_P(W4a16Edges, NanInOneTokenStaysThere) {
  const W4Trial trial({.m = 3, .n = 128, .k = 2048, .out_dtype = DType::f32}, WeightSpec{}, device());
  const Tensor& x = trial.data.a.view();
  static_cast<std::uint16_t*>(x.data)[2048 + 700] = 0xFFFF;
  trial.placed.x.assign(x);
  trial.placed.run();
  const std::vector<float> y = values_of(trial.placed.y);
  for (std::size_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isnan(y[i]), i / 128 == 1);
}

testing::AssertionResult shards_are_right(const GemmSpec& spec, const QuantizedWeight& weight, Device device, int ranks,
                                          WeightSplit split) {
  const GemmData data = defining_gemm(runnable(spec), weight);
  const ShardedW4a16 sharded(data, weight, device, ranks, split);
  sharded.run();
  sharded.collect(data);
  const Verdict verdict = verify(data);
  return verdict.passed() ? testing::AssertionSuccess() : testing::AssertionFailure() << verdict.text();
}

TEST_P(W4a16Edges, ShardsMakeTheWhole) {
  const auto by_rows = [&](std::int64_t k, const WeightSpec& how, int ranks) {
    const GemmSpec spec{.m = 4, .n = 72, .k = k, .out_dtype = DType::f32, .beta = 1, .bias = true};
    return shards_are_right(spec, random_weight(spec, how), device(), ranks, WeightSplit::rows);
  };
  EXPECT_TRUE(by_rows(384, {128}, 4));
  EXPECT_TRUE(by_rows(512, {128, Zeros::integers, true, DType::f16}, 2));
  EXPECT_TRUE(by_rows(2048, {128, Zeros::symmetric, true}, 8));
  for (int seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const GemmSpec spec = dice.gemm_spec(40, 400);
    const QuantizedWeight weight = random_weight(spec, any_weight_spec(dice));
    const int ranks = dice.between(2, 5);
    EXPECT_TRUE(shards_are_right(spec, weight, device(), ranks, dice.pick({WeightSplit::rows, WeightSplit::columns})))
        << seed;
  }
}

TEST_P(W4a16Edges, AnActOrderShardMayLackAGroup) {
  const GemmSpec spec{.m = 4, .n = 64, .k = 256};
  WeightData data = random_weight(spec, {32, Zeros::integers, true}).data();
  std::ranges::partition(data.group_of, [](int group) { return group != 3; });
  const QuantizedWeight weight(std::make_shared<const WeightData>(data));
  ASSERT_EQ(weight.shard_rows({0, 64}).groups(), 7);
  EXPECT_TRUE(shards_are_right(spec, weight, device(), 4, WeightSplit::rows));
}

/// With an identity as x, y is the weight as the kernel sees it.
TEST_P(W4a16Edges, WeightsAreWithinTheirRoundingOfTheExactOnes) {
  constexpr std::int64_t side = 128;
  std::vector<float> identity(side * side);
  for (std::int64_t i = 0; i < side; ++i) identity[i * side + i] = 1;
  for (int seed = 0; seed < 12; ++seed) {
    const DType dtype = runnable(seed % 2 == 0 ? DType::f16 : DType::bf16);
    const WeightSpec how{32, static_cast<Zeros>(seed % 3), false, seed < 6 ? DType::f16 : DType::bf16};
    WeightData data = random_weight({.n = side, .k = side}, how).data();
    if (how.zeros == Zeros::fractions)
      std::ranges::copy(std::array{65504.0F, -65504.0F, 1000.5F, 0x1p-24F, 16.0F, -0.5F}, data.zeros.begin());
    const QuantizedWeight weight(std::make_shared<const WeightData>(data));
    const Array y(device(), DType::f32, {side, side}, {Layout::column_major});
    w4a16_gemm(Array::copy_of({identity.data(), DType::f32, Device::cpu(), {side, side}}, device(), dtype).view(),
               PackedWeight(weight, device()), y.view());
    const Array exact(Device::cpu(), DType::f32, {side, side}, {Layout::column_major});
    dequantize(weight, exact.view().transposed());
    const std::vector<float> got = values_of(y);
    const std::vector<float> expected = values_of(exact);
    const float unit = dtype == DType::f16 ? 0x1p-11F : 0x1p-8F;
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (how.zeros != Zeros::fractions && how.scale_dtype == dtype) {
        ASSERT_EQ(got[i], rounded(expected[i], dtype));
      }
      const float step =
          how.zeros == Zeros::fractions
              ? std::abs(data.scale(static_cast<std::int64_t>(i % side), static_cast<std::int64_t>(i / side / 32)))
              : 0;
      ASSERT_NEAR(got[i], expected[i], (step > 0 ? 4 : 2.01F) * unit * (std::abs(expected[i]) + step))
          << seed << " " << i;
    }
  }
}

TEST_P(W4a16Edges, EveryRunGivesTheSameBits) {
  const bool is_quick = device().is_cuda() && !gpu_is_emulated();
  for (const auto& [m, n, k, runs] : {std::array{1, 512, 8192, 100}, {16, 512, 3584, 100}, {16, 256, 512, 1000}}) {
    const W4Trial trial({.m = m, .n = n, .k = k, .out_dtype = DType::f32}, WeightSpec{}, device());
    std::set<std::string> results;
    for (int run = 0; run < (is_quick ? runs : 2); ++run) {
      trial.placed.y.poison();
      trial.placed.run();
      results.insert(bytes_of(trial.placed.y));
    }
    EXPECT_EQ(results.size(), 1);
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_F(W4a16Streams, TheAdvertisedWorkspaceIsEnoughUnderAnyLimit) {
  for (const bool act_order : {false, true}) {
    const W4Trial trial({.m = 1, .n = 2560, .k = 1024}, {.act_order = act_order}, gpu);
    const std::size_t bytes = trial.placed.workspace_bytes();
    const Array workspace(gpu, DType::f16, {static_cast<std::int64_t>(bytes / 2)}, {.margin = 3});
    workspace.poison();
    for (const int limit : {0, 3, 11, 100})
      EXPECT_TRUE(trial.runs_right({nullptr, {workspace.view().data, bytes}, limit}));
    EXPECT_TRUE(workspace.gaps_are_intact());
  }
}

TEST_F(W4a16Streams, AGraphOnASideStreamSeesNewInputs) {
  const auto stream = driver::create_stream(gpu.index);
  const W4Trial trial({.m = 4, .n = 200, .k = 2048}, {.act_order = true}, gpu);
  const auto replay = driver::capture(gpu.index, stream.get(), [&] { trial.placed.run(stream.get()); });
  for (int round = 1; round <= 3; ++round) {
    trial.data.a.assign(random_array(trial.data.spec.dtype, {4, 2048}, Values::normal, round).view());
    trial.placed.x.assign(trial.data.a.view(), stream.get());
    replay();
    driver::synchronize(gpu.index, stream.get());
    EXPECT_TRUE(trial.is_right());
  }
}

/// Under PDL, each call starts before the previous call has ended, and they share a workspace and counters.
TEST_F(W4a16Streams, ChainsOfCallsOnSeveralStreamsAreRight) {
  const std::int64_t side = gpu_is_emulated() ? 512 : 4096;
  const auto chain = [&](std::int64_t m, int rounds, Stream stream, std::string& result) {
    const GemmSpec spec = runnable({.m = m, .n = side, .k = side});
    const std::array weights{PackedWeight(random_weight(spec, {}), gpu),
                             PackedWeight(random_weight(spec, {.act_order = true}), gpu)};
    const Array x = Array::copy_of(random_array(spec.dtype, {m, side}, spec.values, 0).view(), gpu, spec.dtype);
    const std::array sides{x, Array(gpu, spec.dtype, {m, side})};
    for (int i = 0; i < rounds; ++i) {
      w4a16_gemm(sides.at(i % 2).view(), weights.at(i / 2 % 2), sides.at(1 - i % 2).view(),
                 {1 / std::sqrt(static_cast<float>(side))}, stream);
      if (stream == nullptr) driver::synchronize(gpu.index, stream);
    }
    driver::synchronize(gpu.index, stream);
    EXPECT_FALSE(is_all_nan(x));
    result = bytes_of(x);
  };
  const int rounds =
      gpu_is_emulated() || gpu_tier() == Tier::sm70 ? 4 : 200;  // The values grow, and f16 would overflow.
  constexpr std::array tokens{1, 16, 40};
  std::array<std::string, tokens.size()> together;
  {
    std::array<std::jthread, tokens.size()> threads;
    for (std::size_t i = 0; i < tokens.size(); ++i)
      threads.at(i) =
          std::jthread([&, i] { chain(tokens.at(i), rounds, driver::create_stream(gpu.index).get(), together.at(i)); });
  }
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    std::string alone;
    chain(tokens.at(i), rounds, nullptr, alone);
    EXPECT_TRUE(together.at(i) == alone) << tokens.at(i);
  }
}

}  // namespace
}  // namespace tileweft::test
