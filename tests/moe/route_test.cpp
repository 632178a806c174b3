#include <gmock/gmock.h>

#include <cstring>
#include <numeric>
#include <set>

#include "tests/support/closeness.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tileweft/moe.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(Routing);

using testing::ElementsAre;
using testing::FloatNear;
using Floats = std::vector<float>;

struct Chosen {
  std::vector<int> ids;
  Floats weights;
};

Chosen routed(const Array& logits, int top_k, RouteOptions options, const Floats& bias = {}, Storage storage = {}) {
  const Device device = logits.view().device;
  const Array ids(device, DType::i32, {logits.view().sizes[0], top_k}, storage);
  const Array weights = poisoned(device, DType::f32, ids.view().sizes, storage);
  const Array placed_bias = copy_on(device, {bias.data(), DType::f32, Device::cpu(), {std::ssize(bias)}});
  if (!bias.empty()) options.bias = placed_bias.view();
  route(logits.view(), ids.view(), weights.view(), options);
  Chosen chosen{{}, values_of(weights)};
  chosen.ids.resize(chosen.weights.size());
  ids.copy_to({chosen.ids.data(), DType::i32, Device::cpu(), ids.view().sizes});
  EXPECT_TRUE(weights.gaps_are_intact());
  return chosen;
}

Array logits_on(Device device, const Floats& values, std::int64_t tokens = 1) {
  return copy_on(device, {values.data(), DType::f32, Device::cpu(), {tokens, std::ssize(values) / tokens}});
}

void expect_two(const Chosen& chosen, int first, int second, float first_weight, float second_weight) {
  EXPECT_THAT(chosen.ids, ElementsAre(first, second));
  EXPECT_THAT(chosen.weights, ElementsAre(FloatNear(first_weight, 1e-4), FloatNear(second_weight, 1e-4)));
}

TEST_P(Routing, MatchesTheModelsOnAnExample) {
  const Array logits = logits_on(device(), {3, -3, 1, 2, 0, -1, 1.5, 0.5});
  expect_two(routed(logits, 2, {}), 0, 3, 0.7311, 0.2689);
  expect_two(routed(logits, 2, {.normalize = false}), 0, 3, 0.5322, 0.1958);
  const RouteOptions deepseek{.scoring = Scoring::sigmoid, .scale = 2.5, .groups = 4, .top_groups = 2};
  expect_two(routed(logits, 2, deepseek), 3, 6, 1.2965, 1.2035);
  // The bias chooses, but stays out of the weights. A dropped group loses even to scores below 0.
  for (const float shift : {0.0F, -2.0F}) {
    Floats bias(8, shift);
    bias[7] += 0.3F;
    expect_two(routed(logits, 2, deepseek, bias), 7, 3, 1.0352, 1.4648);
  }
}

TEST_P(Routing, KeepsApartWhatRoundingWouldTie) {
  const RouteOptions sigmoid{.scoring = Scoring::sigmoid};
  EXPECT_THAT(routed(logits_on(device(), {0, 0}), 1, sigmoid, {4.001, 4.002}).ids, ElementsAre(1));
  EXPECT_THAT(routed(logits_on(device(), {20, 30}), 1, sigmoid).ids, ElementsAre(1));
  EXPECT_THAT(routed(logits_on(device(), {-0.0F, 0, 1, 1}), 3, {}).ids, ElementsAre(2, 3, 0));
}

TEST_P(Routing, GivesNanOnlyToATokenThatHasOne) {
  constexpr float inf = std::numeric_limits<float>::infinity();
  const float nan = std::nanf("");
  const Array logits = logits_on(device(), {0, 1, 2, 3, nan, nan, nan, nan, 5, nan, 4, 0, -inf, 0, -inf, -inf}, 4);
  for (const RouteOptions& options : {RouteOptions{}, {.scoring = Scoring::sigmoid}, {.groups = 2, .top_groups = 1}}) {
    const Chosen chosen = routed(logits, 2, options);
    for (int slot = 0; slot < 8; ++slot) {
      EXPECT_TRUE(chosen.ids[slot] >= 0 && chosen.ids[slot] < 4 && chosen.ids[slot] != chosen.ids[slot ^ 1]);
      EXPECT_EQ(std::isnan(chosen.weights[slot]), slot / 2 == 1 || slot / 2 == 2) << slot;
    }
  }
}

/// The definition for one token, in fp64.
Chosen defined_route(std::span<const float> logits, int top_k, const RouteOptions& options, const Floats& bias) {
  const auto best_first = [](const std::vector<double>& values) {
    std::vector<int> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](int i) { return std::pair{values[i], -i}; });
    return order;
  };
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  std::vector<double> scores;
  for (const double logit : logits)
    scores.push_back(std::exp(logit) / (options.scoring == Scoring::softmax ? sum : 1 + std::exp(logit)));
  std::vector<double> biased = scores;
  for (std::size_t i = 0; i < bias.size(); ++i) biased[i] += bias[i];
  const auto size = std::ssize(scores) / options.groups;
  std::vector<double> group_scores;
  for (auto first = biased.begin(); first != biased.end(); first += size) {
    std::vector<double> group(first, first + size);
    std::ranges::sort(group, std::greater());
    group_scores.push_back(group[0] + (options.group_top_k == 2 && size > 1 ? group[1] : 0));
  }
  const std::vector<int> groups = best_first(group_scores);
  for (const int group : std::span(groups).subspan(options.top_groups))
    std::fill_n(biased.begin() + group * size, size, -HUGE_VAL);
  Chosen chosen{best_first(biased), {}};
  chosen.ids.resize(top_k);
  sum = 0;
  for (const int id : chosen.ids) sum += scores[id];
  for (const int id : chosen.ids)
    chosen.weights.push_back(static_cast<float>(scores[id] / (options.normalize ? sum : 1) * options.scale));
  return chosen;
}

TEST_P(Routing, FollowsItsDefinition) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int groups = dice.pick({1, 1, 3, 8, 32});
    const int size = seed < 4 ? (max_experts >> seed / 2) / groups : dice.between(1, 300 / groups);
    const RouteOptions options{dice.pick({Scoring::softmax, Scoring::sigmoid}),
                               dice.flip(),
                               dice.pick({1.0F, 2.5F}),
                               std::nullopt,
                               groups,
                               dice.between(1, groups),
                               dice.between(1, 2)};
    const int experts = groups * size;
    const int top_k = dice.between(1, std::min(32, size * options.top_groups));
    const Array logits = noise(dice, device(), dice.pick({DType::f16, DType::bf16, DType::f32}),
                               {dice.size(seed % 8 == 7 ? 80 : 20), experts}, dice.storage());
    const Floats bias = dice.flip() ? values_of(noise(dice, Device::cpu(), DType::f32, {experts})) : Floats();
    const Chosen found = routed(logits, top_k, options, bias, dice.storage());
    const Floats values = values_of(logits);
    for (std::size_t token = 0; token < values.size() / experts; ++token) {
      const Chosen expected = defined_route(std::span(values).subspan(token * experts, experts), top_k, options, bias);
      EXPECT_THAT(std::span(found.ids).subspan(token * top_k, top_k), testing::ElementsAreArray(expected.ids));
      for (int slot = 0; slot < top_k; ++slot)
        EXPECT_NEAR(found.weights[token * top_k + slot], expected.weights[slot], 2e-6);
    }
  }
}

TEST_P(Routing, RefusesBadArguments) {
  const Array logits(device(), DType::f32, {1, 8});
  const Array wide(device(), DType::f32, {1, max_experts + 1});
  EXPECT_TRUE(refuses([&] { routed(logits, 9, {}); }, "top_k is 9"));
  EXPECT_TRUE(refuses([&] { routed(logits, 3, {.groups = 4}); }, "at most the 2 experts"));
  EXPECT_TRUE(refuses([&] { routed(logits, 1, {.groups = 3}); }, "groups is 3"));
  EXPECT_TRUE(refuses([&] { routed(logits, 1, {.groups = 2, .top_groups = 3}); }, "top_groups is 3"));
  EXPECT_TRUE(refuses([&] { routed(logits, 1, {}, {0, 0}); }, "bias is [2], but must be [8]"));
  EXPECT_TRUE(refuses([&] { routed(wide, 1, {}); }, "there are 1025 experts"));
}

}  // namespace
}  // namespace tileweft::test
