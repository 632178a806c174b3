// Calls whose sequences have very different numbers of queries, or few queries for their keys.

#include <cmath>

#include "runtime/driver/driver.hpp"
#include "tests/support/attention_trial.hpp"
#include "tests/support/decode_trial.hpp"
#include "tests/support/devices.hpp"

namespace tileweft::test {
namespace {

using MixedQueries = OnGpu;

AttentionSpec mixed_spec(const std::vector<int>& queries, const std::vector<int>& keys, int query_heads = 2,
                         int key_heads = 1) {
  return {.queries = varlen_side(query_heads, queries),
          .keys = varlen_side(key_heads, keys),
          .qk_size = 16,
          .vo_size = 16,
          .out_dtype = DType::f32,
          .options = {.causal = true}};
}

TEST_F(MixedQueries, ComeThroughAttentionWithAnyOptions) {
  int decoded = 0;
  const int seeds = gpu_is_emulated() ? 24 : 200;
  for (int seed = 0; seed < seeds; ++seed) {
    Dice dice(seed);
    AttentionSpec spec = random_decode_spec(dice, 900, {1, 1, 3, 9, 17, 40});
    spec.qk_size = detail::round_up(spec.qk_size, 8);
    spec.vo_size = detail::round_up(spec.vo_size, 8);
    spec.options.anchor = dice.pick({Anchor::bottom_right, Anchor::top_left});
    if (dice.flip()) {
      spec.queries = {spec.queries.heads, lengths_of(spec.queries).front()};
      spec.keys = {spec.keys.heads, dice.between(500, 900)};
      spec.batch = dice.between(1, 2);
    }
    const AttentionTrial trial(spec, gpu, {{dice.pick({Layout::row_major, Layout::heads_outside})}, dice.storage()});
    ASSERT_TRUE(trial.computes(dice.pick({0, 0, 1, 3}))) << "seed " << seed;
    decoded += trial.placed.kernel().starts_with("decode") ? 1 : 0;
  }
  EXPECT_GT(decoded, seeds / 3);
}

/// So large a batch has items of four heads, of two and of one, and each follows the others in a block.
TEST_F(MixedQueries, HaveItemsOfEveryShapeInOneBlock) {
  std::vector<int> queries(260);
  std::vector<int> keys(260, 5);
  for (int i = 0; i < std::ssize(queries); i += 13) {
    queries[i] = std::array{1, 9, 40, 2, 20, 64, 5}.at(i % 7);
    keys[i] = 1 + i * 7 % 200;
  }
  const DecodeTrial trial(mixed_spec(queries, keys, 8, 4), gpu, 16);
  for (const int sm_limit : {0, 3}) {
    trial.ranks[0].poison();
    EXPECT_TRUE(trial.computes(sm_limit)) << sm_limit;
  }
}

/// The two kernels round differently, which shows which of them computed a sequence.
TEST_F(MixedQueries, AreDividedAnewAtEachReplayOfAGraph) {
  constexpr int chunk = 100;  // So short a prefill suits the forward kernel on every tier.
  const int many = gpu_is_emulated() ? 6000 : 60000;
  AttentionTrial trial(mixed_spec({1, chunk, 2}, {many, chunk, 50}, 1), gpu);
  const auto stream = detail::driver::create_stream(gpu.index);
  const auto replay = detail::driver::capture(gpu.index, stream.get(), [&] { trial.placed.run({stream.get()}); });
  for (const bool is_prefill : {true, false, true}) {
    AttentionSpec spec = mixed_spec({1, chunk, 2}, {is_prefill ? many : chunk, is_prefill ? chunk : many, 50}, 1);
    trial.data = AttentionData(spec);
    const Array starts = integers_on(Device::cpu(), spec.keys.starts);
    trial.placed.cu_seqlens_k.value_or(Array()).assign(starts.view(), stream.get());
    trial.placed.poison(stream.get());
    replay();
    detail::driver::synchronize(gpu.index, stream.get());
    EXPECT_TRUE(trial.is_right());

    spec.options.scheduler = AttentionScheduler::persistent;
    const AttentionTrial forward(spec, gpu);
    forward.placed.run();
    const std::vector<float> ours = values_of(trial.placed.o);
    const std::vector<float> theirs = values_of(forward.placed.o);
    EXPECT_EQ(std::equal(&ours[16], &ours[16UL * (1 + chunk)], &theirs[16]), is_prefill);
  }
}

TEST_F(MixedQueries, WithABadLengthOrPageSpoilOnlyTheirOwnSequence) {
  const std::vector queries{1, 30, 150, 2};
  const AttentionSpec spec = mixed_spec(queries, {40, 40, 160, 40});
  for (int bad = 0; bad < 3; ++bad) {
    for (const bool lacks_page : {false, true}) {
      const DecodeTrial trial(spec, gpu, 16);
      const KeyCache& cache = trial.ranks[0].cache;
      const Tensor list = (lacks_page ? cache.table.value_or(Array()) : cache.lengths).view().slice(0, {bad, bad + 1});
      detail::copy_and_wait(gpu, list.data, std::array{-1}.data(), sizeof(int), nullptr);
      trial.ranks[0].run(nullptr);
      const std::vector<float> o = values_of(trial.ranks[0].o);
      for (int i = 0; i < std::ssize(o); ++i) {
        const bool is_bad = i / 32 >= spec.queries.starts[bad] && i / 32 < spec.queries.starts[bad + 1];
        ASSERT_EQ(std::isnan(o[i]), is_bad) << "sequence " << bad << ", token " << i / 32;
      }
    }
  }
}

TEST_F(MixedQueries, WithABadEndOfTheKeysSpoilOnlyTheirOwnSequence) {
  const AttentionTrial trial(mixed_spec({1, 20, 2}, {300, 300, 300}), gpu);
  for (const int end : {599, 901, -1}) {
    const Array starts = integers_on(Device::cpu(), {0, 300, 600, end});
    trial.placed.cu_seqlens_k.value_or(Array()).assign(starts.view());
    trial.placed.run();
    const std::vector<float> o = values_of(trial.placed.o);
    for (int i = 0; i < std::ssize(o); ++i) ASSERT_EQ(std::isnan(o[i]), i / 32 >= 21) << end << ", token " << i / 32;
  }
}

TEST_F(MixedQueries, WhoseStartsKeepFallingBackStayInBounds) {
  std::vector<int> queries(80);
  queries[0] = 3;
  queries[1] = 40;
  const DecodeTrial trial(mixed_spec(queries, std::vector(80, 70)), gpu, 16);
  std::vector<int> starts{0, 3, 3};
  while (starts.size() <= queries.size()) starts.push_back(starts.back() == 3 ? 43 : 3);
  const Array list = integers_on(gpu, starts);
  const PlacedDecode& placed = trial.ranks[0];
  DecodeOptions options = placed.options;
  options.cu_seqlens_q = list.view();
  decode(placed.q.view(), placed.cache.k.view(), placed.cache.v.view(), placed.o.view(), options);
  const std::vector<float> o = values_of(placed.o);
  for (int i = 0; i < std::ssize(o); ++i) ASSERT_EQ(std::isnan(o[i]), i / 32 >= 3) << "token " << i / 32;
  EXPECT_TRUE(placed.o.gaps_are_intact());
}

}  // namespace
}  // namespace tileweft::test
