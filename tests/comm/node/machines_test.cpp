// Several machines, each with several GPUs.

#include <thread>

#include "tests/comm/node/node.hpp"
#include "tests/support/decode_trial.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tileweft/collectives.hpp"
#include "tools/harness/gemm/verify_ranks.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;

/// Ranks 0 and 1 are on one machine, and ranks 2 and 3 on the other.
class TwoMachines : public OnGpu {
 protected:
  void TearDown() override {
    EXPECT_FALSE(usage().nccl_bytes.empty());
    for (const auto& [ranks, bytes] : usage().nccl_bytes)
      EXPECT_NE(ranks.first / 2, ranks.second / 2) << "NCCL has carried " << bytes << " bytes within a machine";
  }

 private:
  ScopedNode node_{machines_of(2, 2)};
};
using ThreeMachines = OnGpu;

TEST_F(TwoMachines, RunEveryStrategyAndFuseWithinEach) {
  for (const Sharding& sharding : every_strategy(4, true)) {
    if (sharding.strategy == Strategy::atomic) continue;
    const GemmSpec spec{.m = 530, .n = 521, .k = 43, .beta = 2, .bias = true, .values = Values::integers};
    usage().kernels.clear();
    EXPECT_TRUE(computes_in_world(Trial(spec, all_gpus(), {}, sharding), 2));
    const bool is_fused = sharding.strategy != Strategy::unfused && sharding.strategy != Strategy::bulk_synchronous;
    EXPECT_EQ(has_run(sharding.gathers() ? "gather_gemm" : "scatter_gemm"), is_fused)
        << detail::name_of(sharding.operation()) << ", " << detail::name_of(sharding.strategy);
  }
}

void take_random_products(int count) {
  for (int seed = 0; seed < count; ++seed) {
    Dice dice(seed);
    const GemmSpec spec = seed % 4 == 0 ? dice.other_type_spec(300, 60) : dice.gemm_spec(300, 60);
    const Sharding sharding = dice.sharding(static_cast<int>(all_gpus().size()), false);
    ASSERT_TRUE(computes_in_world(Trial(spec, all_gpus(), dice.gemm_storage(), sharding), 2)) << "seed " << seed;
  }
}

TEST_F(TwoMachines, TakeRandomShapesStridesAndOptions) { take_random_products(40); }

TEST_F(ThreeMachines, TakeRandomShapesStridesAndOptions) {
  const ScopedNode node(machines_of(3, 2));
  take_random_products(15);
}

TEST_F(TwoMachines, CarryEveryCollectiveAndStrategyBackToBack) {
  run_ranks(all_gpus(), stress_back_to_back, {.heap_bytes = 4U << 20U});
}

TEST_F(TwoMachines, Decode) {
  for (int seed = 0; seed < 4; ++seed) {
    Dice dice(seed);
    const AttentionSpec spec = random_decode_spec(dice, 200, {1, 3, 20});
    const DecodeTrial trial(spec, gpu, {.shares = even_shares(spec.keys, 4), .has_gpu_for_each_rank = true});
    trial.in_world([&](World& world) { trial.run(world, 2); });
    EXPECT_TRUE(trial.is_right()) << "seed " << seed;
  }
}

TEST_F(TwoMachines, SumAFourBitProduct) {
  const GemmSpec spec{.m = 7, .n = 100, .k = 512, .bias = true};
  const Sharding sharding{Schedule::all_reduce, 4};
  const QuantizedWeight weight = random_weight(spec, {});
  const GemmData data = defining_gemm(spec, weight);
  std::vector<PlacedGemm> ranks;
  for (const Device device : all_gpus()) ranks.emplace_back(data, device, GemmStorage{}, sharding, device.index);
  const auto body = [&](World& world) {
    const PlacedGemm& own = ranks[world.rank()];
    const PackedWeight shard(weight.shard_rows(shard_range(spec.k, world.rank(), 4)), world.device());
    w4a16_gemm_all_reduce(world, own.a.view(), shard, own.d.view(), {.bias = view_of(own.bias)});
    world.synchronize();
  };
  run_ranks(all_gpus(), body, {.heap_bytes = sharding.heap_bytes(spec)});
  const Verdict verdict = verify_ranks(data, sharding, ranks);
  EXPECT_TRUE(verdict.passed()) << verdict.text();
}

TEST_F(TwoMachines, SendEachByteBetweenThemOnce) {
  const auto bytes_from_first = [](Schedule schedule, Strategy strategy) {
    usage().nccl_bytes.clear();
    const GemmSpec spec{.m = 256, .n = 64, .k = 64, .dtype = DType::f32, .out_dtype = DType::f32};
    EXPECT_TRUE(computes_in_world(Trial(spec, all_gpus(), {}, {schedule, 4, strategy}), 2));
    std::size_t total = 0;
    for (const auto& [ranks, bytes] : usage().nccl_bytes) total += ranks.first < 2 ? bytes : 0;
    return total / 1024;  // Without the headers.
  };
  for (const Strategy strategy : {Strategy::fused, Strategy::unfused}) {
    // Half of a matrix of 64 KiB.
    EXPECT_EQ(bytes_from_first(Schedule::all_gather_a, strategy), 32);
    EXPECT_EQ(bytes_from_first(Schedule::reduce_scatter_a, strategy), 32);
  }
}

TEST_F(TwoMachines, ReplayAGraph) {
  const Trial trial({.m = 530, .n = 264, .k = 32}, all_gpus(), {}, {Schedule::all_reduce, 4});
  const auto body = [&](World& world) {
    const auto call = [&] { trial.run(world, {world.stream(), {}, 2}); };
    const auto replay = detail::driver::capture(world.device().index, world.stream(), call);
    replay();
    trial.ranks[world.rank()].d.poison(world.stream());
    replay();
  };
  run_ranks(all_gpus(), body, small_heap);
  EXPECT_TRUE(trial.is_right());
}

TEST_F(TwoMachines, ViewOnlyTheirOwnMachinesMemory) {
  const auto body = [](World& world) {
    const Symmetric memory = world.allocate(DType::f32, {8});
    EXPECT_NE(memory.on_rank(world.rank() ^ 1).data, memory.view().data);
    EXPECT_TRUE(
        refuses([&] { static_cast<void>(memory.on_rank(world.rank() ^ 2)); }, "by NCCL", ErrorKind::unsupported));
  };
  run_ranks(all_gpus(), body, small_heap);
}

/// Runs `call` on every rank, and expects each that takes part to be told `words`.
void expect_failure_on_all(const std::function<bool(World&)>& call, const std::string& words, WorldOptions options) {
  std::atomic<int> waiting = 4;
  const auto body = [&](World& world) {
    if (call(world)) {
      EXPECT_TRUE(refuses([&] { world.synchronize(); }, words, ErrorKind::world_failed)) << "rank " << world.rank();
    }
    for (--waiting; waiting > 0;) std::this_thread::sleep_for(5ms);
  };
  options.heap_bytes = small_heap.heap_bytes;
  EXPECT_THROW(run_ranks(all_gpus(), body, options), Error);
}

TEST_F(TwoMachines, AllFailAtOnceWhenSomeMakeAnotherCall) {
  const auto trial_of = [](Schedule schedule) {
    return Trial({.m = 32, .n = 32, .k = 16}, all_gpus(), {}, {schedule, 4});
  };
  for (const unsigned odd_ranks : {0b0001U, 0b1000U, 0b1100U, 0b1010U}) {
    const std::array trials{trial_of(Schedule::reduce_scatter_a), trial_of(Schedule::all_gather_a)};
    const auto call = [&](World& world) {
      try {
        trials.at(odd_ranks >> world.rank() & 1U).run(world);
      } catch (const Error& error) {  // The others' kernels may be quicker than this rank's host.
        EXPECT_EQ(error.kind(), ErrorKind::world_failed);
      }
      return true;
    };
    expect_failure_on_all(call, "differs from rank", {.timeout = 1000s});
  }
}

TEST_F(TwoMachines, AllNameARankThatIsLate) {
  const auto call = [](World& world) {
    if (world.rank() != 3) barrier(world);
    return world.rank() != 3;
  };
  expect_failure_on_all(call, "rank 2 waited 0.1 s for rank 3", {.timeout = 100ms});
}

}  // namespace
}  // namespace tileweft::test
