// The CPU's code is the reference here. The Python tests compare it with transformers, and test the distribution.

#include <cmath>
#include <limits>
#include <set>

#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tileweft/sampling.hpp"
#include "tools/harness/array_helpers.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(Sample);
using SampleKernel = OnGpu;

constexpr float endless = std::numeric_limits<float>::infinity();
constexpr float undefined = std::numeric_limits<float>::quiet_NaN();

/// Rows of logits, each with options of its own.
struct Draws {
  std::int64_t vocabulary;
  DType dtype = DType::f32;
  std::vector<float> logits = {};
  std::vector<float> temperatures = {};
  std::vector<int> top_ks = {};
  std::vector<float> top_ps = {};

  void add(const std::vector<float>& row, float temperature, int top_k = 0, float top_p = 1) {
    logits.insert(logits.end(), row.begin(), row.end());
    temperatures.push_back(temperature);
    top_ks.push_back(top_k);
    top_ps.push_back(top_p);
  }

  [[nodiscard]] std::vector<int> on(Device device, Storage storage = {}, int sm_limit = 0) const {
    const std::int64_t rows = std::ssize(top_ks);
    const Array placed = Array::copy_of({logits.data(), DType::f32, {}, {rows, vocabulary}}, device, dtype, storage);
    const Array temperature = copy_on(device, {temperatures.data(), DType::f32, {}, {rows}});
    const Array top_k = copy_on(device, {top_ks.data(), DType::i32, {}, {rows}});
    const Array top_p = copy_on(device, {top_ps.data(), DType::f32, {}, {rows}});
    const Array tokens(device, DType::i32, {rows}, {.margin = 3});
    tokens.poison();
    sample(placed.view(), tokens.view(), {temperature.view(), top_k.view(), top_p.view(), 7, vocabulary},
           {nullptr, {}, sm_limit});
    EXPECT_TRUE(tokens.gaps_are_intact());
    std::vector<int> result(rows);
    tokens.copy_to({result.data(), DType::i32, {}, {rows}});
    return result;
  }
};

/// Flat or sharp, with many ties or few, and at times with the likely tokens first or with most tokens masked.
std::vector<float> random_logits(Dice& dice, int vocabulary) {
  std::vector<float> row = values_of(random_array(DType::f32, {vocabulary}, Values::normal, dice.between(0, 1 << 30)));
  const float spread = dice.pick({0.3F, 1.0F, 4.0F});
  const float slope = dice.pick({0.0F, 8.0F}) / static_cast<float>(vocabulary);
  const float offset = dice.pick({0.0F, -30.0F});
  const bool has_ties = dice.flip();
  const int period = dice.pick({1, 1, 1, 300});
  for (int token = 0; token < vocabulary; ++token) {
    const float logit = row[token] * spread - slope * static_cast<float>(token) + offset;
    row[token] = has_ties ? std::round(logit) : logit;
    if (token % period != 0) row[token] = -endless;
  }
  return row;
}

TEST_F(SampleKernel, DrawsWhatTheCpuDraws) {
  Dice dice(1);
  for (const int vocabulary : {1, 7, 256, 257, 1000, 4099, 9000}) {
    for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
      Draws draws{vocabulary, dtype};
      for (int rows = dice.between(1, gpu_is_emulated() ? 3 : 200); rows > 0; --rows) {
        draws.add(random_logits(dice, vocabulary), dice.pick({0.0F, 0.6F, 1.0F, 1.0F, 3.0F}),
                  dice.pick({0, 0, 1, 3, 20, 500}), dice.pick({0.0F, 0.13F, 0.57F, 0.91F, 1.0F}));
      }
      EXPECT_EQ(draws.on(gpu, dice.storage(), dice.pick({0, 0, 2})), draws.on({})) << vocabulary;
    }
  }
  EXPECT_TRUE(counters_are_zero({.device = gpu}));
}

TEST_F(SampleKernel, TakesMoreGroupsThanThreads) {
  Dice dice(2);
  Draws draws{263'000, DType::bf16};
  std::vector<float> row = random_logits(dice, 263'000);
  std::fill(row.end() - 30, row.end(), 40.0F);
  draws.add(row, 1, 50, 0.49F);
  const std::vector<int> tokens = draws.on(gpu);
  EXPECT_GE(tokens[0], 263'000 - 15);
  EXPECT_EQ(tokens, draws.on({}));
}

TEST_P(Sample, GivesAValidTokenWhateverTheDeviceHolds) {
  constexpr float least = std::numeric_limits<float>::lowest();
  Draws draws{4};
  draws.add({-endless, -endless, -endless, -endless}, 1, 2, 0.5F);
  draws.add({undefined, undefined, undefined, undefined}, 0);
  draws.add({undefined, -endless, least, undefined}, 1, 3, 0.9F);
  draws.add({least, endless, 1e38F, undefined}, 1, 2, 0.9F);
  draws.add({1, 5, 5, 2}, undefined);
  draws.add({1, 5, 5, 2}, -1, -1, -1);
  draws.add({1, 5, 5, 2}, 1, 0, -1);
  draws.add({1, 2, 3, 4}, 1e-44F, std::numeric_limits<int>::max(), undefined);
  draws.add({-endless, -endless, 3, -endless}, endless, -5, 2);
  EXPECT_EQ(draws.on(device()), (std::vector{0, 0, 2, 1, 1, 1, 2, 3, 2}));
}

TEST_P(Sample, SharesInfiniteLogitsAndTiesOfTopK) {
  Draws draws{4};
  for (int row = 0; row < 10; ++row) draws.add({endless, 0, endless, -endless}, 1, 1);
  const std::vector<int> tokens = draws.on(device(), {}, 2);
  EXPECT_EQ(std::set(tokens.begin(), tokens.end()), (std::set{0, 2}));
}

TEST_P(Sample, RefusesBadArguments) {
  const Array logits(device(), DType::bf16, {2, 8});
  const Array tokens(device(), DType::i32, {2});
  const Array three(device(), DType::i32, {3});
  const auto with = [&](const SampleOptions& options) {
    return [&, options] { sample(logits.view(), tokens.view(), options); };
  };
  EXPECT_TRUE(refuses(with({.temperature = -1}), "temperature is -1, but must be finite and at least 0"));
  EXPECT_TRUE(refuses(with({.top_k = -1}), "top_k is -1"));
  EXPECT_TRUE(refuses(with({.top_p = undefined}), "top_p is nan, but must be from 0 to 1"));
  EXPECT_TRUE(refuses(with({.seed = three.view()}), "seed is [3], but must be [2]"));
  EXPECT_TRUE(refuses(with({.seed = tokens.view()}), "seed overlaps tokens"));
  EXPECT_TRUE(refuses(with({.top_p = tokens.view()}), "top_p is i32, but must be f32", ErrorKind::wrong_type));
  EXPECT_TRUE(refuses([&] { sample(logits.view(), three.view()); }, "tokens is [3], but must be [2]"));
  EXPECT_TRUE(refuses([&] { sample(logits.view().slice(1, {0, 0}), tokens.view()); }, "at least one token"));
}

}  // namespace
}  // namespace tileweft::test
