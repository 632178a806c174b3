#include "tileweft/parallel_moe.hpp"

#include "runtime/driver/driver.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/experts_trial.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(ParallelMoe);

constexpr WorldOptions moe_heap{.heap_bytes = 4U << 20U};

/// One layer, of which each rank gets some tokens and some experts.
struct SpreadLayer : PlacedExperts {
  SpreadLayer(const ExpertsSpec& spec, Device device, std::vector<std::int64_t> token_ends)
      : PlacedExperts(spec, device), ends(std::move(token_ends)) {
    for (int rank = 0; rank < std::ssize(ends); ++rank) most = std::max(most, static_cast<int>(tokens_of(rank).size()));
  }

  [[nodiscard]] Range tokens_of(int rank) const { return {rank == 0 ? 0 : ends[rank - 1], ends[rank]}; }
  [[nodiscard]] Tensor own(const Array& array, const World& world) const {
    return array.view().slice(0, tokens_of(world.rank()));
  }

  void run(World& world, int sm_limit = 0) const {
    const Range held = shard_range(spec.experts, world.rank(), world.size());
    ExpertWeights share = expert_weights();
    for (GroupWeights* weight : {&share.gate_up, &share.down}) {
      if (const auto* dense = std::get_if<ConstTensor>(weight)) *weight = dense->slice(0, held);
    }
    for (std::optional<ConstTensor>* bias : {&share.gate_up_bias, &share.down_bias}) {
      if (*bias) *bias = (*bias)->slice(0, held);
    }
    ExpertsOptions given = spec.options;
    given.all_experts = spec.experts;
    if (c) given.c = own(*c, world);
    Launch launch;
    launch.sm_limit = sm_limit;
    parallel_experts(world, own(x, world), {own(ids, world), own(weights, world)}, share, own(y, world), most, given,
                     launch);
  }

  void in_world(const std::function<void(World&)>& body, const WorldOptions& options = moe_heap) const {
    const Device device = x.view().device;
    if (device.is_cuda()) detail::driver::synchronize(device.index, nullptr);
    run_ranks(std::vector(ends.size(), device), body, options);
  }

  std::vector<std::int64_t> ends;
  int most = 1;
};

SpreadLayer any_layer(Dice& dice, Device device, int ranks, int most_tokens) {
  ExpertsSpec spec = any_experts_spec(dice, most_tokens);
  spec.hidden = detail::round_up(spec.hidden, 8);
  spec.experts += ranks - 1;
  if (ranks > 1) spec.quantized.reset();  // Packed weights have no slices.
  std::vector<std::int64_t> ends{spec.tokens};
  for (int rank = 1; rank < ranks; ++rank) ends.push_back(dice.between(0, static_cast<int>(spec.tokens)));
  std::ranges::sort(ends);
  return {spec, device, ends};
}

WorldOptions any_world(Dice& dice, Device device) {
  WorldOptions options = moe_heap;
  options.link = dice.pick({Link::direct, Link::direct, Link::host});
  // The real NCCL refuses threads that share a GPU.
  if (device.is_cuda() && gpu_is_emulated() && dice.between(0, 3) == 0)
    options = {moe_heap.heap_bytes, {}, 0, {}, Transport::nccl};
  return options;
}

TEST_P(ParallelMoe, ExpertsAreRightAndRepeat) {
  for (int seed = 0; seed < 12; ++seed) {
    Dice dice(seed);
    const SpreadLayer layer = any_layer(dice, device(), std::array{2, 4, 8, 1, 3, 1}.at(seed % 6), 100);
    const WorldOptions options = any_world(dice, device());
    layer.in_world([&](World& world) { layer.run(world); }, options);
    ASSERT_TRUE(is_right(layer)) << "seed " << seed;
    const auto first = bytes_of(layer.y);
    layer.y.poison();
    layer.in_world([&](World& world) { layer.run(world, 1 + world.rank() % 2); }, options);
    ASSERT_TRUE(bytes_of(layer.y) == first) << "seed " << seed;
  }
}

TEST_P(ParallelMoe, TallTilesAndPackedWeightsTravelToo) {
  const ExpertsSpec tall{.tokens = 300, .hidden = 328, .intermediate = 64, .experts = 2, .top_k = 2, .has_c = true};
  ExpertsSpec packed = tall;
  packed.tokens = 20;
  packed.quantized = WeightSpec{.batched = true};
  for (const SpreadLayer& layer : {SpreadLayer(tall, device(), {170, 300}), SpreadLayer(packed, device(), {20})}) {
    layer.in_world([&](World& world) { layer.run(world); });
    EXPECT_TRUE(is_right(layer));
  }
}

TEST_P(ParallelMoe, OneRankSendsNothingAndAnotherReceivesNothing) {
  const SpreadLayer layer({.tokens = 9, .hidden = 24, .intermediate = 16, .experts = 6, .top_k = 2}, device(),
                          {0, 4, 9});
  std::vector<int> ids(18);
  for (int slot = 0; slot < 18; ++slot) ids[slot] = slot % 2 * 5;  // Every token chooses the same two.
  ids[6] = 6;
  set_ids(layer, ids);
  layer.in_world([&](World& world) {
    for (int call = 0; call < 3; ++call) layer.run(world);
  });
  EXPECT_TRUE(is_right(layer));
  const std::vector<float> y = values_of(layer.y);
  for (std::size_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isnan(y[i]), i / 24 == 3);
}

TEST_P(ParallelMoe, DispatchSortsTheRowsAndCombineSumsThem) {
  for (int seed = 0; seed < 8; ++seed) {
    Dice dice(seed);
    const int ranks = std::array{2, 3, 8, 1}.at(seed % 4);
    const SpreadLayer layer = any_layer(dice, device(), ranks, 40);
    const ExpertsSpec& spec = layer.spec;
    std::vector<Array> rows;
    std::vector<Array> ends;
    for (int rank = 0; rank < ranks; ++rank) {
      rows.push_back(poisoned(device(), spec.dtype, {std::int64_t{ranks} * layer.most * spec.top_k, spec.hidden}));
      ends.emplace_back(device(), DType::i32, Dims{shard_range(spec.experts, rank, ranks).size()});
    }
    const auto body = [&](World& world) {
      const Tensor ids = layer.own(layer.ids, world);
      const Tensor own_rows = rows[world.rank()].view();
      dispatch(world, layer.own(layer.x, world), ids, own_rows, ends[world.rank()].view(), {spec.experts, layer.most});
      combine(world, own_rows, ids, layer.own(layer.y, world), {spec.experts, layer.most});
    };
    layer.in_world(body, any_world(dice, device()));

    const std::vector<float> x = values_of(layer.x);
    std::vector<int> ids(spec.tokens * spec.top_k);
    layer.ids.copy_to({ids.data(), DType::i32, Device::cpu(), layer.ids.view().sizes});
    for (int rank = 0; rank < ranks; ++rank) {
      const Range held = shard_range(spec.experts, rank, ranks);
      std::vector<float> expected;
      std::vector<int> found(held.size());
      ends[rank].copy_to({found.data(), DType::i32, Device::cpu(), {held.size()}});
      for (std::int64_t expert = held.begin; expert < held.end; ++expert) {
        for (std::int64_t slot = 0; slot < std::ssize(ids); ++slot) {
          const auto token = x.begin() + slot / spec.top_k * spec.hidden;
          if (ids[slot] == expert) expected.insert(expected.end(), token, token + spec.hidden);
        }
        ASSERT_EQ(found[expert - held.begin] * spec.hidden, std::ssize(expected)) << "seed " << seed;
      }
      expected.resize(std::int64_t{ranks} * layer.most * spec.top_k * spec.hidden);
      ASSERT_TRUE(values_of(rows[rank]) == expected) << "seed " << seed;
    }
    const std::vector<float> y = values_of(layer.y);
    for (std::size_t i = 0; i < y.size(); ++i)
      ASSERT_NEAR(y[i], spec.top_k * x[i], std::abs(x[i]) / 32) << "seed " << seed;
  }
}

TEST_P(ParallelMoe, FailsWithNaNIfARankIsMissing) {
  const SpreadLayer layer({.tokens = 5, .hidden = 16, .intermediate = 8, .experts = 2}, device(), {5, 5});
  const auto body = [&](World& world) {
    if (world.rank() == 0) layer.run(world);
  };
  layer.PlacedExperts::run();
  EXPECT_TRUE(refuses([&] { layer.in_world(body, {1U << 20U, std::chrono::milliseconds(100)}); }, "for rank 1",
                      ErrorKind::world_failed));
  EXPECT_TRUE(is_all_nan(layer.y));
}

TEST_P(ParallelMoe, NamesBadArgumentsAndTheHeapThatItNeeds) {
  SpreadLayer layer({.tokens = 4, .hidden = 16, .intermediate = 8, .experts = 2}, device(), {4});
  const auto body = [&](World& world) {
    layer.most = 3;
    EXPECT_TRUE(
        refuses([&] { layer.run(world); }, "max_tokens is 3, but must be at least 1, and at least this rank's 4"));
    layer.most = 100'000;
    EXPECT_TRUE(refuses([&] { layer.run(world); },
                        "parallel_experts: this call needs heap_bytes = ", ErrorKind::out_of_memory));
    const Tensor x = layer.x.view();
    EXPECT_TRUE(refuses([&] { combine(world, x, layer.ids.view(), layer.y.view(), {2, 5}); },
                        "rows is [4, 16], but must be [5, 16]"));
    EXPECT_TRUE(refuses([&] { combine(world, x, layer.ids.view(), layer.y.view(), {0, 4}); }, "there are 0 experts"));
    EXPECT_TRUE(refuses([&] { combine(world, x.slice(1, {0, 12}), layer.ids.view(), layer.y.view(), {2, 4}); },
                        "must have a multiple of 8", ErrorKind::unsupported));
    layer.most = 4;
    layer.run(world);
  };
  layer.in_world(body, small_heap);
  EXPECT_TRUE(is_right(layer));
}

}  // namespace
}  // namespace tileweft::test
