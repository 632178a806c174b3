// Cases whose results are worked out by hand. Most are faults that other kernels have had.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "tests/support/attention_trial.hpp"
#include "tests/support/devices.hpp"

namespace tileweft::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::IsNan;
using Floats = std::vector<float>;

TILEWEFT_SUITE_ON_EACH_DEVICE(AttentionEdges);
using AttentionStarts = OnGpu;

constexpr float ln2 = std::numbers::ln2_v<float>;
constexpr int size = 64;

auto is(const Floats& expected, float within = 1e-5F) {
  return testing::Pointwise(testing::NanSensitiveFloatNear(within), expected);
}

/// One sequence, or several if starts are given. Each number is repeated through a whole head of one token.
struct Case {
  Floats q;
  Floats k;
  Floats v;
  AttentionOptions options = {};
  std::vector<int> q_starts = {};
  std::vector<int> k_starts = {};
  Floats sinks = {};
  int q_heads = 1;
  int k_heads = 1;
  DType dtype = DType::bf16;

  struct Result {
    Floats o;
    Floats lse;
  };

  /// So few queries may run on the decode kernel. Naming a scheduler keeps them on the forward kernel, which must
  /// agree.
  [[nodiscard]] Result on(Device device) const {
    const Result chosen = on(device, AttentionScheduler::automatic);
    const Result forward = on(device, AttentionScheduler::persistent);
    for (std::size_t i = 0; i < chosen.o.size(); ++i) {
      const auto near = [](float value, float share) {
        return testing::NanSensitiveFloatNear(value, std::isfinite(value) ? share * (1 + std::abs(value)) : 0);
      };
      EXPECT_THAT(forward.o[i], near(chosen.o[i], 5e-3F));
      EXPECT_THAT(forward.lse[i], near(chosen.lse[i], 1e-4F));
    }
    return chosen;
  }

  [[nodiscard]] Result on(Device device, AttentionScheduler scheduler) const {
    const auto place = [&](const Floats& values, std::int64_t heads, DType type) {
      const std::int64_t tokens = std::ssize(values) / heads;
      const ConstTensor dense(values.data(), DType::f32, Device::cpu(), {1, tokens, heads, size}, {0, heads, 1, 0});
      const ConstTensor varlen(values.data(), DType::f32, Device::cpu(), {tokens, heads, size}, {heads, 1, 0});
      return Array::copy_of(q_starts.empty() ? dense : varlen, device, type);
    };
    const std::int64_t tokens = std::ssize(q) / q_heads;
    AttentionArrays arrays{
        place(q, q_heads, dtype),
        place(k, k_heads, dtype),
        place(v, k_heads, dtype),
        place(q, q_heads, DType::f32),
        Array(device, DType::f32, q_starts.empty() ? Dims{1, q_heads, tokens} : Dims{q_heads, tokens}),
        {},
        {},
        {}};
    if (!sinks.empty())
      arrays.sinks = Array::copy_of({sinks.data(), DType::f32, Device::cpu(), {q_heads}}, device, DType::bf16);
    if (!q_starts.empty()) {
      arrays.cu_seqlens_q = integers_on(device, q_starts);
      arrays.cu_seqlens_k = integers_on(device, k_starts);
    }
    arrays.o.poison();
    arrays.lse.poison();
    AttentionOptions all_options = arrays.options(options);
    all_options.scheduler = scheduler;
    attention(arrays.q.view(), arrays.k.view(), arrays.v.view(), arrays.o.view(), all_options);
    const Floats all = values_of(arrays.o);
    Result result{.o = {}, .lse = values_of(arrays.lse)};
    for (auto head = all.begin(); head != all.end(); head += size) {
      EXPECT_THAT(Floats(head, head + size), Each(testing::NanSensitiveFloatEq(*head)));
      result.o.push_back(*head);
    }
    return result;
  }
};

TEST_P(AttentionEdges, NanInPaddingOrAnotherSequenceNeverArrives) {
  for (const int place : {0, 100, 255}) {
    Floats k(256, nan);
    Floats v(256, nan);
    k[place] = 0;
    v[place] = 3;
    const auto padded = Case{.q = {1}, .k = k, .v = v, .q_starts = {0, 1}, .k_starts = {place, place + 1}}.on(device());
    EXPECT_THAT(padded.o, is({3}));
    EXPECT_THAT(padded.lse, is({0}));
    const auto among =
        Case{.q = {nan, 1, nan}, .k = k, .v = v, .q_starts = {0, 1, 2, 3}, .k_starts = {0, place, place + 1, 256}}.on(
            device());
    EXPECT_NEAR(among.o[1], 3, 1e-5);
  }
  // A cache whose unused end no query sees.
  EXPECT_THAT((Case{{0, 0}, {0, 0, nan}, {2, 4, nan}, {.causal = true, .anchor = Anchor::top_left}}.on(device()).o),
              is({2, 3}));
}

TEST_P(AttentionEdges, NanInASequenceIsNotHidden) {
  EXPECT_THAT((Case{{1, nan}, {1, 1}, {2, 2}}.on(device()).o), is({2, nan}));
  Floats k(300);
  k[200] = nan;
  EXPECT_THAT((Case{{1}, k, Floats(300)}.on(device()).lse), Each(IsNan()));
}

TEST_P(AttentionEdges, RowsThatSeeNoKeyAreZero) {
  const auto [o, lse] = Case{Floats(5), {1, 1}, {1, 3}, {.causal = true}}.on(device());
  EXPECT_THAT(o, is({0, 0, 0, 1, 2}));
  EXPECT_THAT(lse, is({-inf, -inf, -inf, 0, ln2}));
  EXPECT_THAT((Case{{0, 0}, {0}, {inf}, {.causal = true}}.on(device()).o), ElementsAre(0, inf));
  for (const bool causal : {false, true}) {
    const auto empty = Case{Floats(4, 1), {}, {}, {.causal = causal}}.on(device());
    EXPECT_THAT(empty.o, is(Floats(4)));
    EXPECT_THAT(empty.lse, is(Floats(4, -inf)));
  }
  EXPECT_THAT((Case{Floats(4), Floats(3), {5, 6, 7}, {}, {0, 2, 2, 4}, {0, 1, 2, 3}}.on(device()).o), is({5, 5, 7, 7}));
}

TEST_P(AttentionEdges, HugeLogitsAreRight) {
  const auto [o, lse] = Case{{133120}, {133120}, {133120}}.on(device());
  EXPECT_THAT(o, ElementsAre(133120));
  EXPECT_THAT(lse, ElementsAre(FloatNear(8 * 133120.0F * 133120.0F, 1e5F)));
  EXPECT_THAT((Case{{133120}, {-133120, -133120}, {1, 3}}.on(device()).o), is({2}));
  for (const DType dtype : {DType::f16, DType::bf16}) {
    // One score, early or late, stands out from the rest, which are either positive or far below zero.
    for (const auto& [rest, peak] :
         {std::pair{1.0F, 4.0F}, {1.0F, 3072.0F}, {-3072.0F, -20.0F}, {-3072.0F, 0.0F}, {-9.0F, -5.0F}}) {
      for (const int place : {0, 250, 399}) {
        Case test{.q = {1}, .k = Floats(400, rest), .v = Floats(400, 1), .dtype = dtype};
        test.k[place] = peak;
        test.v[place] = 7;
        const auto result = test.on(device());
        EXPECT_THAT(result.o, is({7}, 1e-3F)) << peak << " at " << place;
        EXPECT_THAT(result.lse, is({8 * peak}, 1e-2F));
      }
    }
  }
}

TEST_P(AttentionEdges, ScoresThatKeepRisingAreEachCountedOnce) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    // From rises that leave the running maximum alone for a few KV blocks, to a rise that overflows a float.
    for (const float rise : {1.0F, 2.0F, 4.0F, 12.0F, 24.0F, 128.0F}) {
      Case test{.q = {1}, .k = {}, .v = {}, .dtype = dtype};
      constexpr int top = 6;
      double sum = 0;
      double weighted = 0;
      for (int stair = 0; stair <= top; ++stair) {
        const double weight = 100 * std::exp(double{rise} * (stair - top));
        test.k.insert(test.k.end(), 100, rise / 8 * static_cast<float>(stair));
        test.v.insert(test.v.end(), 100, static_cast<float>(top - stair));
        sum += weight;
        weighted += weight * (top - stair);
      }
      const auto result = test.on(device());
      EXPECT_THAT(result.o, is({static_cast<float>(weighted / sum)}, 5e-3F)) << rise;
      EXPECT_THAT(result.lse, is({top * rise + static_cast<float>(std::log(sum))}, 1e-3F)) << rise;
    }
  }
}

TEST_P(AttentionEdges, TinyAndHugeValuesSurviveALeapOfTheScores) {
  for (const float value : {0x1p-100F, 0x1p100F}) {
    for (const float leap : {0.0F, 4.0F, 30.0F, 64.0F}) {
      Case test{.q = {1}, .k = Floats(400, 0), .v = Floats(400, value), .dtype = DType::bf16};
      test.k[200] = leap / 8;
      EXPECT_THAT(test.on(device()).o, is({value}, value / 128)) << leap;
    }
  }
}

TEST_P(AttentionEdges, HugeValuesSurviveManyKeysAfterALeap) {
  Case test{.q = {1}, .k = Floats(12800, 27.0F / 8), .v = Floats(12800, 0x1p100F)};
  std::fill_n(test.k.begin(), 128, 0);
  EXPECT_THAT(test.on(device()).o, is({0x1p100F}, 0x1p93F));
}

TEST_P(AttentionEdges, WindowsIncludeBothEnds) {
  const auto with = [&](SlidingWindow window) {
    return Case{Floats(4), Floats(4), {0, 1, 2, 3}, {.window = window}}.on(device()).o;
  };
  EXPECT_THAT(with({1, 0}), is({0, 0.5, 1.5, 2.5}));
  EXPECT_THAT(with({0, 1}), is({0.5, 1.5, 2.5, 3}));
  EXPECT_THAT(with({std::numeric_limits<std::int64_t>::max(), 0}), is({0, 0.5, 1, 1.5}));
}

TEST_P(AttentionEdges, HeadsGroupInAnyRatio) {
  Floats expected;
  for (const float head : {0, 1, 2, 3}) expected.insert(expected.end(), 7, head);
  EXPECT_THAT((Case{.q = Floats(28), .k = Floats(4), .v = {0, 1, 2, 3}, .q_heads = 28, .k_heads = 4}.on(device()).o),
              is(expected));
}

TEST_P(AttentionEdges, LogSumExpIsNaturalSoResultsMerge) {
  const auto [o, lse] = Case{{0, 0}, Floats(4), {0, 4, 4, 4}, {}, {0, 1, 2}, {0, 1, 4}}.on(device());
  const float total = std::exp(lse[0]) + std::exp(lse[1]);
  EXPECT_NEAR(std::log(total), 2 * ln2, 1e-5);
  EXPECT_NEAR((o[0] * std::exp(lse[0]) + o[1] * std::exp(lse[1])) / total, 3, 1e-5);
}

TEST_P(AttentionEdges, ScalesOfZeroOrLessKeepTheMask) {
  const auto with = [&](float scale) {
    return Case{{1, 1}, {9, 1}, {2, 4}, {.scale = scale, .causal = true}}.on(device()).o;
  };
  EXPECT_THAT(with(0), is({2, 3}));
  EXPECT_THAT(with(-1), is({2, 4}));
  EXPECT_THAT(with(1e-42F), is({2, 3}));
  EXPECT_THAT(with(3e38F), is({2, 2}));
  EXPECT_THAT(with(-3e38F), is({2, 4}));
}

TEST_P(AttentionEdges, SoftCapComesBeforeTheMask) {
  const auto [o, lse] = Case{{1, 1}, {-100, 100}, {0, 5}, {.causal = true, .softcap = ln2}}.on(device());
  EXPECT_THAT(o, is({0, 4}, 1e-3F));
  EXPECT_THAT(lse, is({-ln2, std::log(2.5F)}, 1e-3F));
}

TEST_P(AttentionEdges, SinksJoinOnlyTheDenominator) {
  const auto [o, lse] =
      Case{.q = Floats(6), .k = {0}, .v = {6}, .options = {.causal = true}, .sinks = {0, -inf, 1024}, .q_heads = 3}.on(
          device());
  EXPECT_THAT(o, is({0, 0, 0, 3, 6, 0}));
  EXPECT_THAT(lse, is({0, ln2, -inf, 0, 1024, 1024}));
}

TEST_F(AttentionStarts, ThatAreInvalidSpoilOnlyTheirOwnSequence) {
  constexpr int most = std::numeric_limits<int>::max();
  const auto with = [](const std::vector<int>& q_starts, const std::vector<int>& k_starts) {
    return Case{Floats(3), Floats(3), {5, 6, 7}, {}, q_starts, k_starts}.on(gpu).o;
  };
  EXPECT_THAT(with({0, 1, 2, 3}, {0, 1, 0, 3}), is({5, nan, 6}));
  EXPECT_THAT(with({0, 1, 2, 3}, {-most, 1, 2, most}), is({nan, 6, nan}));
  EXPECT_THAT(with({-most, 1, 2, most}, {0, 1, 2, 3}), is({nan, 6, nan}));
  EXPECT_THAT(with({0, 1, most, 2, 3}, {0, 1, 1, 2, 3}), is({5, nan, 7}));
  EXPECT_THAT(with({0, 1, -1, 2, 3}, {0, 1, 1, 2, 3}), is({5, nan, 7}));
  EXPECT_THAT(with({0, 2, 1, 2, 3}, {0, 1, 1, 2, 3}), is({nan, nan, 7})) << "two sequences claim one row";
}

}  // namespace
}  // namespace tileweft::test
