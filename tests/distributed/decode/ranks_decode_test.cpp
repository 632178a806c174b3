#include <thread>

#include "runtime/driver/driver.hpp"
#include "tests/support/attention_trial.hpp"
#include "tests/support/decode_trial.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;

TILEWEFT_SUITE_ON_EACH_DEVICE(RanksDecode);
using RanksDecodeOnGpu = OnGpu;

/// Splits each sequence's keys between the ranks at random. Many of the shares are empty.
KeyShares random_shares(Dice& dice, const AttentionSpec& spec, int ranks) {
  KeyShares shares(ranks);
  for (int left : lengths_of(spec.keys)) {
    for (int rank = 0; rank < ranks; ++rank) {
      const int share = dice.flip() ? 0 : dice.between(0, left);
      shares[rank].push_back(rank + 1 == ranks ? left : share);
      left -= share;
    }
  }
  return shares;
}

TEST_P(RanksDecode, GivesEveryRankTheSameWholeResult) {
  for (int seed = 0; seed < 30; ++seed) {
    Dice dice(seed);
    const AttentionSpec spec = random_decode_spec(dice, 400, {1, 1, 1, 3, 16, 20});
    const KeyShares shares = random_shares(dice, spec, std::array{1, 2, 3, 4, 8}.at(seed % 5));
    const DecodeTrial trial(spec, device(), {{dice.pick({0, 1, 16})}, shares, {}, dice.storage()});
    WorldOptions options{.link = dice.pick({Link::direct, Link::direct, Link::host})};
    // The real NCCL refuses threads that share a GPU.
    if (device().is_cuda() && gpu_is_emulated() && seed % 4 == 3) options = {.transport = Transport::nccl};
    trial.in_world([&, sm_limit = dice.pick({0, 0, 1})](World& world) { trial.run(world, sm_limit); }, options);
    ASSERT_TRUE(trial.is_right()) << "seed " << seed;
  }
}

TEST_F(RanksDecodeOnGpu, ReplaysCallsBackToBackWhileRanksLag) {
  const std::array specs{decode_spec({300, 20}, 2), decode_spec({9, 500}, 1)};
  const std::array trials{DecodeTrial(specs[0], gpu, {{1}, even_shares(specs[0].keys, 3)}),
                          DecodeTrial(specs[1], gpu, {{0}, {{0, 0}, {9, 499}, {0, 1}}})};
  trials[0].in_world([&](World& world) {
    const auto replay = detail::driver::capture(gpu.index, world.stream(), [&] {
      for (const DecodeTrial& trial : trials) trial.run(world);
    });
    for (int round = 0; round < 4; ++round) {
      if (round % 3 == world.rank()) std::this_thread::sleep_for(5ms);
      for (const DecodeTrial& trial : trials) trial.ranks[world.rank()].poison(world.stream());
      replay();
      replay();
    }
  });
  for (const DecodeTrial& trial : trials) EXPECT_TRUE(trial.is_right());
}

TEST_P(RanksDecode, CountsAppendedKeysOnTheLastRank) {
  AttentionSpec spec = decode_spec({50}, 3);
  spec.options = {.causal = true, .window = {30, 0}};
  DecodeTrial trial(spec, device(), {{4}, {{40}, {10}}});
  const Array before = integers_on(device(), {40, 7});
  for (PlacedDecode& rank : trial.ranks) {
    rank.options.cache_seqlens = ConstTensor(before.view().data, DType::i32, device(), {2, 1});
    rank.options.appended = 3;
  }
  trial.in_world([&](World& world) { trial.run(world); });
  EXPECT_TRUE(trial.is_right());
}

TEST_P(RanksDecode, NeedsTheOthersLengthsOnlyForAMask) {
  DecodeTrial trial(decode_spec({50}, 2), device(), {{}, {{40}, {10}}});
  const Array lengths = integers_on(device(), {40, 10});
  trial.in_world([&](World& world) {
    DecodeOptions& options = trial.ranks[world.rank()].options;
    options.cache_seqlens = lengths.view().slice(0, {world.rank(), world.rank() + 1});
    trial.run(world);
    options.causal = true;
    EXPECT_TRUE(refuses([&] { trial.run(world); }, "cache_seqlens must be [2, 1]"));
  });
  EXPECT_TRUE(trial.is_right());
}

TEST_F(RanksDecodeOnGpu, ABadLengthOnOneRankSpoilsItsSequenceOnAll) {
  for (const int queries : {1, 17}) {
    DecodeTrial trial(decode_spec({50, 50}, queries), gpu, {{}, {{40, 40}, {10, 10}}});
    const Array lengths = integers_on(gpu, {11, 10});
    trial.ranks[1].options.cache_seqlens = lengths.view();
    trial.in_world([&](World& world) { trial.run(world); });
    const std::vector<float> o = values_of(trial.ranks[0].o);
    for (std::size_t i = 0; i < o.size(); ++i) ASSERT_EQ(std::isnan(o[i]), i < o.size() / 2) << queries << " " << i;
  }
}

TEST_P(RanksDecode, NamesARankThatNeverArrivesOrMakesAnotherCall) {
  for (const int queries : {1, 17}) {
    for (const bool is_absent : {true, false}) {
      DecodeTrial trial(decode_spec({50}, queries), device(), {{}, {{40}, {10}}});
      trial.ranks[0].o.assign(by_sequence(trial.data.spec, trial.data.q.view()));
      trial.ranks[1].options.scale = 2;
      const auto body = [&](World& world) {
        if (world.rank() == 0 || !is_absent) trial.run(world);
      };
      EXPECT_TRUE(refuses([&] { trial.in_world(body, {.timeout = is_absent ? 100ms : 1000s}); },
                          is_absent ? "for rank 1" : "differs from rank", ErrorKind::world_failed));
      EXPECT_TRUE(is_all_nan(trial.ranks[0].o)) << queries;
    }
  }
}

}  // namespace
}  // namespace tileweft::test
