#include <ranges>
#include <set>

#include "copy/copy.hpp"
#include "gemm/w4a16/early_read.hpp"
#include "gemm/w4a16/gemv/plan.hpp"
#include "gemm/w4a16/plan.hpp"
#include "quant/packing/packing.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/w4a16_trial.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using namespace detail::quant;
using namespace detail::w4a16;

TILEWEFT_SUITE_FROM_TIER(W4a16, sm70);
using W4a16Kernels = OnGpuFrom<Tier::sm70>;

TEST_P(W4a16, IsRightForAnyShapeLayoutAndQuantisation) {
  for (int seed = 0; seed < (gpu_is_emulated() ? 80 : 300); ++seed) {
    Dice dice(seed);
    GemmSpec spec = runnable(dice.gemm_spec(300, 600));
    if (seed % 4 == 0) spec.activation = Dice(seed).activation();
    const W4Trial trial(spec, any_weight_spec(dice), device(), dice.gemm_storage());
    ASSERT_TRUE(trial.runs_right({nullptr, {}, dice.pick({0, 0, 1, 3, 7})})) << "seed " << seed;
  }
}

testing::AssertionResult runs_right_as(const W4Trial& trial, const W4Choice& choice) {
  Arguments arguments("test", Device::cuda(), "x");
  const PlacedW4a16& placed = trial.placed;
  const W4Problem problem = check_w4a16(arguments, placed.x.view(), placed.weight, placed.y.view(), placed.options());
  WorkspaceLayout layout;
  const W4Plan plan = plan_w4a16(problem, choice, choice.places * choice.splits, layout);
  const Queue queue{Device::cuda(), nullptr, processor_count(Device::cuda())};
  placed.y.poison();
  run_w4a16(queue, plan, problem, claim_workspace("test", layout, {}, queue).get());
  if (!counters_are_zero(queue)) return testing::AssertionFailure() << "it left a counter set";
  return trial.is_right() << " as " << plan.kernel;
}

QuantizedWeight weight_with_runs(const GemmSpec& spec, int runs, Zeros zeros, DType scale_dtype) {
  WeightData data = random_weight(spec, {runs == 3 ? 8 : 128 / runs, zeros, false, scale_dtype}).data();
  // Groups of 16, 12 and 4.
  for (int k = 0; k < spec.k && runs == 3; ++k) data.group_of[k] = k / 32 * 3 + k % 32 / 16 + k % 32 / 28;
  return QuantizedWeight(std::make_shared<const WeightData>(data));
}

TEST_F(W4a16Kernels, EveryKernelIsRightWithEveryKindOfWeightTile) {
  int seed = 0;
  for (const W4Form& form : w4_forms_of(gpu_tier())) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      for (const int runs : {1, 2, 3, 4}) {
        for (const Zeros zeros : {Zeros::symmetric, Zeros::fractions}) {
          Dice dice(++seed);
          const GemmSpec spec{.m = form.tokens - 3,
                              .n = form.outputs - 5,
                              .k = 248,
                              .dtype = dtype,
                              .out_dtype = DType::f32,
                              .seed = static_cast<std::uint64_t>(seed)};
          const W4Trial trial(spec, weight_with_runs(spec, runs, zeros, dice.pick({DType::f16, DType::bf16})), gpu);
          ASSERT_EQ(trial.placed.weight.data().layout.weight_tile.runs, runs);
          ASSERT_TRUE(runs_right_as(trial, {form, 2, {dice.pick({0, 2})}}));
        }
      }
    }
  }
}

TEST_F(W4a16Kernels, TheGemvIsRightWithEveryKindOfWeightTile) {
  if (gpu_tier() != Tier::sm90) GTEST_SKIP() << "only Hopper has it";
  int runs_done = 0;
  for (int seed = 0; seed < 32; ++seed) {
    Dice dice(seed);
    GemmSpec spec = dice.gemm_spec(400, 1);
    spec.m = dice.between(1, 8);
    spec.k = 32 * dice.between(5, 60) - 8 * dice.between(0, 1);
    spec.batches = std::nullopt;
    spec.dtype = seed / 8 % 2 == 0 ? DType::f16 : DType::bf16;
    spec.activation = dice.activation();
    const Zeros zeros = seed / 4 % 2 == 0 ? Zeros::symmetric : Zeros::fractions;
    const W4Trial trial(spec, weight_with_runs(spec, seed % 4 + 1, zeros, dice.pick({DType::f16, DType::bf16})), gpu);
    const PackedLayout& layout = trial.placed.weight.data().layout;
    const int sms = dice.between(2, 9);
    if (!suits_gemv({1, spec.m, layout.lines(), layout.steps, layout.weight_tile.bytes(), sms})) continue;
    ++runs_done;
    ASSERT_TRUE(runs_right_as(trial, {.form = w4_forms.front(), .places = sms, .is_gemv = true})) << "seed " << seed;
  }
  EXPECT_GE(runs_done, 28) << "only the weight tiles with the most scales are too large";
}

TEST_F(W4a16Kernels, TilesAreSharedInEveryWayAndTheRingWraps) {
  for (const W4Form& form : w4_forms_of(gpu_tier())) {
    // Five tiles. On three places, two are shared, and then each block has a whole one.
    const GemmSpec spec{.m = form.tokens / 2 + 1,
                        .n = 4 * form.outputs + 8,
                        .k = 1024,
                        .beta = 1,
                        .bias = true,
                        .values = Values::integers};
    const W4Trial trial(spec, WeightSpec{}, gpu);
    ASSERT_TRUE(runs_right_as(trial, {form, 3, {1, true}}));
    ASSERT_TRUE(runs_right_as(trial, {form, 15, {3}}));
  }
  const W4Trial deep({.m = 5, .n = 100, .k = 15 * 128, .values = Values::integers}, WeightSpec{}, gpu);
  for (const int pieces : {2, 3, 4, 5, 8, 15})
    ASSERT_TRUE(runs_right_as(deep, {w4_forms_of(gpu_tier()).front(), 16, {pieces}}));
}

TEST_F(W4a16Kernels, ClustersSplitKWithOrWithoutStreamK) {
  if (gpu_tier() != Tier::sm90) GTEST_SKIP() << "only Hopper has clusters";
  int splits = 1;
  for (const W4Form& form : w4_forms) {
    splits = splits == max_cluster_blocks ? 2 : splits + 1;
    const W4Trial trial(
        {.m = form.tokens - 1, .n = form.outputs + 2, .k = 9 * 128, .bias = true, .values = Values::integers},
        WeightSpec{}, gpu);
    ASSERT_TRUE(runs_right_as(trial, {.form = form, .places = 2, .splits = splits}));
    ASSERT_TRUE(runs_right_as(trial, {.form = form, .places = 6, .cut = {2 + splits % 2}, .splits = 2}));
  }
}

TEST_F(W4a16Kernels, ActivateOnlyOnceTheSharesAreAdded) {
  Dice dice(0);
  for (const W4Form& form : w4_forms_of(gpu_tier())) {
    const GemmSpec spec{.m = form.tokens / 2 + 1, .n = 100, .k = 384, .bias = true, .activation = dice.activation()};
    ASSERT_TRUE(runs_right_as(W4Trial(spec, WeightSpec{}, gpu), {form, 3, {3}}));
  }
}

TEST_F(W4a16Kernels, PairsOfBlocksShareXWhetherOrNotTheyShareTiles) {
  if (gpu_tier() != Tier::sm90) GTEST_SKIP() << "only Hopper has clusters";
  for (const W4Form& form : w4_forms | std::views::filter(&W4Form::may_pair)) {
    const W4Trial trial({.m = form.tokens / 2 + 1, .n = 9 * form.outputs + 8, .k = 384, .values = Values::integers},
                        WeightSpec{}, gpu);
    ASSERT_TRUE(runs_right_as(trial, {form, 2, {}, true}));
    ASSERT_TRUE(runs_right_as(trial, {form, 4, {3}, true}));
  }
}

TEST_F(W4a16Kernels, SumsDoNotDependOnWhichBlockAddsThemUp) {
  for (const W4Form& form : w4_forms_of(gpu_tier()).first(gpu_tier() == Tier::sm90 ? 3 : 2)) {
    const W4Trial trial({.m = form.tokens, .n = 256, .k = 11 * 128, .out_dtype = DType::f32}, WeightSpec{}, gpu);
    std::set<std::string> results;
    for (int run = 0; run < (gpu_is_emulated() ? 10 : 100); ++run) {
      ASSERT_TRUE(runs_right_as(trial, {form, 9, {4}}));
      results.insert(bytes_of(trial.placed.y));
    }
    EXPECT_EQ(results.size(), 1);
  }
}

TEST_F(W4a16Kernels, WeightsThatAreReadEarlyHaveBeenWritten) {
  const auto stream = driver::create_stream(gpu.index);
  const Queue queue{gpu, stream.get()};
  for (const int tokens : {1, 40}) {
    const W4Trial first({.m = tokens, .n = 130, .k = 256}, WeightSpec{}, gpu);
    const W4Trial second({.m = 40, .n = 200, .k = 384}, WeightSpec{}, gpu);
    const PackedWeight& weight = second.placed.weight;
    const Matrix packed = padded_matrix(DType::f32, 1, static_cast<std::int64_t>(weight.bytes() / 32), 8)
                              .placed_at(weight.data().memory.get());
    const Memory saved = allocate(gpu, weight.bytes());
    copy_matrix(queue, packed, packed.placed_at(saved.get()));
    driver::fill(gpu.index, packed.data, std::byte{0}, padded_bytes(packed), stream.get());
    driver::capture(gpu.index, stream.get(), [&] {
      copy_matrix(queue, packed.placed_at(saved.get()), packed);
      first.placed.run(stream.get());
      second.placed.run(stream.get());
    })();
    driver::synchronize(gpu.index, stream.get());
    EXPECT_TRUE(second.is_right());
  }
}

TEST_F(W4a16Kernels, ReadWeightsEarlyOnlyAfterAFourBitKernelOfTheSameGraph) {
  if (!capabilities_of(gpu_tier()).has_pdl) GTEST_SKIP() << "no kernel starts early";
  const W4Trial first({.m = 5, .n = 130, .k = 256}, WeightSpec{}, gpu);
  const W4Trial second({.m = 9, .n = 200, .k = 384}, {.act_order = true}, gpu);
  const auto stream = driver::create_stream(gpu.index);
  const Queue queue{gpu, stream.get()};
  Arguments arguments("test", gpu, "x");
  const W4Problem next =
      check_w4a16(arguments, second.placed.x.view(), second.placed.weight, second.placed.y.view(), {});
  W4Problem overwritten = next;
  overwritten.packed = static_cast<const std::byte*>(first.placed.y.view().data) + 16;

  first.placed.run(stream.get());
  EXPECT_FALSE(may_read_early(queue, next)) << "outside a graph, other work may have come between";
  const auto replay = driver::capture(gpu.index, stream.get(), [&] {
    EXPECT_FALSE(may_read_early(queue, next));
    first.placed.run(stream.get());
    EXPECT_TRUE(may_read_early(queue, next));
    EXPECT_FALSE(may_read_early(queue, overwritten));
    driver::fill(gpu.index, second.placed.y.view().data, std::byte{0}, 2, stream.get());
    EXPECT_FALSE(may_read_early(queue, next));
    first.placed.run(stream.get());
    second.placed.run(stream.get());
  });
  EXPECT_FALSE(may_read_early(queue, next));
  replay();
  driver::synchronize(gpu.index, stream.get());
  EXPECT_TRUE(first.is_right());
  EXPECT_TRUE(second.is_right());
}

TEST_P(W4a16, GathersRowsOfEveryLengthAndStride) {
  const auto runs_right = [&](std::int64_t m, std::int64_t k, Storage x) {
    return W4Trial({.m = m, .n = 9, .k = k, .values = Values::integers}, {.act_order = true}, device(), {.a = x})
        .runs_right();
  };
  EXPECT_TRUE(runs_right(2, 8192, {}));
  EXPECT_TRUE(runs_right(1, 32768 + 8, {}));
  EXPECT_TRUE(runs_right(70, 2560, {}));
  EXPECT_TRUE(runs_right(3, 2560, {.layout = Layout::column_major}));
}

TEST_P(W4a16, TakesLeadingDimensionsWhetherOrNotTheyMakeRows) {
  const GemmSpec spec{.m = 10, .n = 40, .k = 136, .batches = 6, .beta = 1};
  const W4Trial trial(spec, {.batched = false}, device());
  const PlacedW4a16& placed = trial.placed;
  const auto split = [](const Tensor& view, Range rows) {
    return Tensor(view.data, view.dtype, view.device, {2, 3, view.sizes[1], view.sizes[2]}).slice(2, rows);
  };
  for (const std::vector<Range>& parts : {std::vector<Range>{{0, 10}}, {{0, 3}, {3, 10}}}) {
    placed.y.poison();
    for (const Range rows : parts)
      w4a16_gemm(split(placed.x.view(), rows), placed.weight, split(placed.y.view(), rows),
                 {1, 1, split(placed.c.value_or(placed.y).view(), rows)});
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_P(W4a16, OneInputServesABatchOfWeightsAndCMayBeTheOutput) {
  const GemmSpec spec = runnable({.m = 5, .n = 130, .k = 300, .batches = 3, .beta = 2});
  const QuantizedWeight weight = random_weight(spec, {.act_order = true});
  const GemmData data = defining_gemm(spec, weight, {.a = random_array(spec.dtype, {5, 300}, spec.values, 1)});
  const PlacedW4a16 placed(data, weight, device());
  const Array c = placed.c.value_or(placed.y);
  w4a16_gemm(placed.x.view(), placed.weight, c.view(), placed.options());
  c.copy_to(data.d.view());
  EXPECT_TRUE(verify(data).passed());
}

}  // namespace
}  // namespace tileweft::test
