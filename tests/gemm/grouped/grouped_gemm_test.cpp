#include "tileweft/grouped_gemm.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "gemm/grouped/choice.hpp"
#include "tests/support/closeness.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tools/harness/moe/placed_weights.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(GroupedGemm);

using Counts = std::vector<int>;

Counts ends_of(const Counts& counts) {
  Counts ends(counts.size());
  std::partial_sum(counts.begin(), counts.end(), ends.begin());
  return ends;
}

Array list_on(Device device, const Counts& list) {
  return copy_on(device, {list.data(), DType::i32, Device::cpu(), {std::ssize(list)}});
}

Array small_integers(Device device, DType dtype, const Dims& sizes, Storage storage, int seed) {
  return copy_on(device, random_array(dtype, sizes, Values::integers, seed).view(), storage);
}

/// Its values are small whole numbers and eighths, so a result in f32 is exact.
struct GroupedCase {
  Counts counts;
  int spare_rows = 0;
  std::int64_t n;
  std::int64_t k;
  DType dtype = DType::bf16;
  DType out_dtype = DType::f32;
  std::optional<WeightSpec> quantized = std::nullopt;
  bool has_bias = false;
  GemmStorage storage = {};
  int sm_limit = 0;

  [[nodiscard]] std::int64_t rows() const { return std::reduce(counts.begin(), counts.end(), spare_rows); }
  [[nodiscard]] double share() const { return out_dtype == DType::f32 ? 0 : rounding_share(out_dtype); }

  [[nodiscard]] testing::AssertionResult multiplies(Device device) const {
    const std::int64_t groups = std::ssize(counts);
    const Array a = small_integers(device, dtype, {rows(), k}, storage.a, 1);
    const PlacedGroupWeights b({.n = n, .k = k, .batches = groups, .dtype = dtype, .values = Values::integers},
                               quantized, device, storage.b);
    const Array bias = small_integers(device, dtype, {groups, n}, storage.c, 2);
    const Array d = poisoned(device, out_dtype, {rows(), n}, storage.d);
    const Array ends = list_on(device, ends_of(counts));
    grouped_gemm(a.view(), b.weights, ends.view(), d.view(), {has_bias ? view_of(bias) : std::nullopt},
                 {nullptr, {}, sm_limit});

    const std::array values{values_of(a), values_of(b.host), values_of(bias)};
    std::vector<double> expected(rows() * n);
    for (std::int64_t group = 0, row = 0; group < groups; ++group) {
      for (const std::int64_t end = row + counts[group]; row < end; ++row) {
        const float* const left = values[0].data() + row * k;
        for (std::int64_t output = group * n; output < (group + 1) * n; ++output)
          expected[row * n + output % n] =
              std::inner_product(left, left + k, values[1].data() + output * k, has_bias ? values[2][output] : 0.0);
      }
    }
    return is_near(d, expected, share());
  }

  [[nodiscard]] testing::AssertionResult finds_weight_gradients(Device device) const {
    const Array dy = small_integers(device, dtype, {rows(), n}, storage.a, 1);
    const Array x = small_integers(device, dtype, {rows(), k}, storage.b, 2);
    const Array dw = poisoned(device, out_dtype, {std::ssize(counts), n, k}, storage.d);
    const Array ends = list_on(device, ends_of(counts));
    grouped_gemm_wgrad(dy.view(), x.view(), ends.view(), dw.view(), {nullptr, {}, sm_limit});

    const std::array values{values_of(dy), values_of(x)};
    std::vector<double> expected(counts.size() * n * k);
    for (std::int64_t group = 0, row = 0; group < std::ssize(counts); ++group) {
      for (const std::int64_t end = row + counts[group]; row < end; ++row) {
        for (std::int64_t i = 0; i < n * k; ++i)
          expected[group * n * k + i] += values[0][row * n + i / k] * values[1][row * k + i % k];
      }
    }
    return is_near(dw, expected, share());
  }
};

GroupedCase any_case(Dice& dice) {
  Counts counts(dice.between(1, 5));
  const int most = dice.pick({3, 20, 150});
  for (int& count : counts) count = dice.between(0, 3) == 0 ? 0 : dice.size(most);
  return {.counts = counts,
          .spare_rows = dice.pick({0, 0, 5}),
          .n = dice.size(280),
          .k = dice.size(200),
          .dtype = dice.pick({DType::f16, DType::bf16}),
          .out_dtype = dice.pick({DType::f16, DType::bf16, DType::f32}),
          .has_bias = dice.flip(),
          .storage = dice.gemm_storage(),
          .sm_limit = dice.pick({0, 2})};
}

int trial_count() { return gpu_is_emulated() ? 16 : 60; }

TEST_P(GroupedGemm, TakesAnySizesAndStrides) {
  for (int seed = 0; seed < trial_count(); ++seed) {
    Dice dice(seed);
    EXPECT_TRUE(any_case(dice).multiplies(device())) << seed;
  }
}

TEST_P(GroupedGemm, TakesAnyWeightsOf4Bits) {
  for (int seed = 0; seed < trial_count(); ++seed) {
    Dice dice(seed);
    GroupedCase trial = any_case(dice);
    WeightSpec how = any_weight_spec(dice);
    how.batched = true;
    how.is_e2m1 = how.zeros == Zeros::symmetric && dice.flip();
    trial.quantized = how;
    EXPECT_TRUE(trial.multiplies(device())) << seed;
  }
}

TEST_P(GroupedGemm, FindsWeightGradientsOfAnySizesAndStrides) {
  for (int seed = 0; seed < trial_count(); ++seed) {
    Dice dice(seed);
    EXPECT_TRUE(any_case(dice).finds_weight_gradients(device())) << seed;
  }
}

TEST_P(GroupedGemm, EveryTileIsRight) {
  const Storage turned{.layout = Layout::column_major};
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const int rows : {5, 20, 40, 90, 150}) {
      GroupedCase trial{
          .counts = {rows + 3, rows - 3}, .n = 520, .k = 72, .dtype = dtype, .out_dtype = dtype, .sm_limit = 2};
      for (const WeightSpec& how : {WeightSpec{}, WeightSpec{.group_size = 32, .is_e2m1 = true}}) {
        EXPECT_TRUE(
            (GroupedCase{.counts = trial.counts, .n = 130, .k = 136, .dtype = dtype, .quantized = how}.multiplies(
                device())))
            << rows;
      }
      if (rows != 5 && rows != 90) continue;
      for (const std::int64_t n : {56, 128, 504}) {
        trial.n = n;
        for (const Storage storage : {Storage{}, turned}) {
          trial.storage.b = storage;
          EXPECT_TRUE(trial.multiplies(device())) << rows << " by " << n;
        }
      }
    }
    EXPECT_TRUE((GroupedCase{.counts = {5, 0, 70, 0}, .n = 136, .k = 264, .dtype = dtype, .out_dtype = dtype}
                     .finds_weight_gradients(device())));
  }
}

TEST_P(GroupedGemm, TakesManyGroupsBandsAndSteps) {
  Counts sparse(600);
  sparse[3] = sparse[255] = sparse[256] = sparse[599] = 2;
  EXPECT_TRUE((GroupedCase{.counts = sparse, .spare_rows = 1, .n = 8, .k = 8}.multiplies(device())));
  for (const auto& how : {std::optional<WeightSpec>(), std::optional(WeightSpec{})})  // Several laps of the ring.
    EXPECT_TRUE((GroupedCase{
        .counts = {140, 30, 190}, .n = 136, .k = 904, .out_dtype = DType::bf16, .quantized = how, .sm_limit = 2}
                     .multiplies(device())));
  EXPECT_TRUE(
      (GroupedCase{.counts = {1, 2200, 1}, .n = 264, .k = 8, .out_dtype = DType::bf16, .sm_limit = 4}.multiplies(
          device())));
}

TEST_P(GroupedGemm, TakesSpansOfSeveralTiles) {
  for (const auto& how : {std::optional<WeightSpec>(), std::optional(WeightSpec{})}) {
    EXPECT_TRUE((GroupedCase{.counts = Counts(9, 2),
                             .spare_rows = 1,
                             .n = 1096,
                             .k = 136,
                             .out_dtype = DType::bf16,
                             .quantized = how,
                             .sm_limit = 1}
                     .multiplies(device())));
  }
  EXPECT_GT(detail::grouped::choose_span_tiles(7, 5, 3, 1), 1);
  EXPECT_EQ(detail::grouped::choose_span_tiles(7, 5, 3, 132), 1);
}

TEST_P(GroupedGemm, MultipliesPartlyEmptyTilesOfManySteps) {
  for (const Counts& counts : {Counts{10, 100, 10, 100}, Counts{270, 130}})
    EXPECT_TRUE((GroupedCase{.counts = counts, .n = 128, .k = 1032, .out_dtype = DType::bf16, .sm_limit = 1}.multiplies(
        device())));
}

TEST_P(GroupedGemm, KeepsNanWithinItsGroup) {
  const float nan = std::nanf("");
  const std::vector<float> rows{1, 1, nan, nan, 2, 2};
  const Array a = Array::copy_of({rows.data(), DType::f32, Device::cpu(), {3, 2}}, device(), DType::bf16);
  const Array ends = list_on(device(), {1, 2, 3});
  const Array dw = poisoned(device(), DType::f32, {3, 2, 2});
  grouped_gemm_wgrad(a.view(), a.view(), ends.view(), dw.view());
  EXPECT_TRUE(is_near(dw, {1, 1, 1, 1, nan, nan, nan, nan, 4, 4, 4, 4}, 0));
}

TEST_P(GroupedGemm, GivesNanForInvalidEnds) {
  const Array a = small_integers(device(), DType::f16, {70, 8}, {}, 0);
  for (const Counts& list : {Counts{-1, 70}, Counts{9, 8}, Counts{3, 71}, Counts{INT_MAX, INT_MIN}}) {
    const Array ends = list_on(device(), list);
    for (const auto& how : {std::optional<WeightSpec>(), std::optional(WeightSpec{})}) {
      const PlacedGroupWeights b({.n = 8, .k = 8, .batches = 2, .dtype = DType::f16}, how, device());
      const Array d = small_integers(device(), DType::f16, {70, 8}, {.margin = 64}, 1);
      grouped_gemm(a.view(), b.weights, ends.view(), d.view());
      EXPECT_TRUE(is_all_nan(d) && d.gaps_are_intact());
    }
    const Array dw = small_integers(device(), DType::f16, {2, 8, 8}, {}, 1);
    grouped_gemm_wgrad(a.view(), a.view(), ends.view(), dw.view());
    EXPECT_TRUE(is_all_nan(dw));
  }
}

TEST_P(GroupedGemm, RefusesBadArguments) {
  const Array a(device(), DType::f16, {4, 8});
  const Array b(device(), DType::f16, {2, 16, 8});
  const Array other_type(device(), DType::bf16, {2, 16, 8});
  const Array d(device(), DType::f16, {4, 16});
  const Array ends = list_on(device(), {1, 4});
  const Array one_end = list_on(device(), {4});
  EXPECT_TRUE(
      refuses([&] { grouped_gemm(a.view(), b.view().transposed(), ends.view(), d.view()); }, "b is [2, 8, 16]"));
  EXPECT_TRUE(
      refuses([&] { grouped_gemm(a.view(), a.view(), ends.view(), d.view()); }, "must be [groups, outputs, inputs]"));
  EXPECT_TRUE(refuses([&] { grouped_gemm(a.view(), other_type.view(), ends.view(), d.view()); }, "b is bf16",
                      ErrorKind::wrong_type));
  EXPECT_TRUE(refuses([&] { grouped_gemm(a.view(), b.view(), one_end.view(), d.view()); }, "there are 2 groups"));
  EXPECT_TRUE(refuses([&] { grouped_gemm(a.view(), b.view(), ends.view(), d.view(), {a.view()}); },
                      "bias is [4, 8], but must be [2, 16]"));
  EXPECT_TRUE(refuses([&] { grouped_gemm_wgrad(d.view(), a.view(), one_end.view(), b.view()); },
                      "dw is [2, 16, 8], but must be [1, 16, 8]"));
}

}  // namespace
}  // namespace tileweft::test
