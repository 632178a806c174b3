// Ranks as threads that are joined by NCCL. The real NCCL refuses threads that share a GPU, so these tests use the
// emulator's NCCL. The tests of processes use the real one.

#include <thread>

#include "tests/comm/node/node.hpp"
#include "tileweft/collectives.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;

using Nccl = OnGpu;

constexpr ErrorKind failed = ErrorKind::world_failed;
constexpr WorldOptions over_nccl{.heap_bytes = 4U << 20U, .transport = Transport::nccl};

TEST_F(Nccl, CarriesRandomProducts) {
  for (int seed = 0; seed < 30; ++seed) {
    Dice dice(seed);
    const GemmSpec spec = seed % 4 == 0 ? dice.other_type_spec(200, 100) : dice.gemm_spec(200, 100);
    const Sharding sharding = dice.sharding(dice.pick({1, 2, 3, 4, 8}), false);
    ASSERT_TRUE(computes_in_world(Trial(spec, gpu, dice.gemm_storage(), sharding), 2, over_nccl)) << "seed " << seed;
  }
}

TEST_F(Nccl, CarriesEveryCollectiveAndStrategyBackToBack) {
  run_ranks(std::vector(3, gpu), stress_back_to_back, over_nccl);
}

TEST_F(Nccl, IsReplayedInAGraph) {
  const Trial trial({.m = 40, .n = 50, .k = 60}, gpu, {}, {Schedule::all_reduce, 2});
  const auto body = [&](World& world) {
    const auto replay = detail::driver::capture(gpu.index, world.stream(), [&] { trial.run(world); });
    replay();
    trial.ranks[world.rank()].d.poison(world.stream());
    replay();
  };
  run_ranks({gpu, gpu}, body, over_nccl);
  EXPECT_TRUE(trial.is_right());
}

TEST_F(Nccl, NamesARankThatIsLateOrGone) {
  for (const bool stays : {true, false}) {
    const Trial trial({.m = 30, .n = 30, .k = 30}, gpu, {}, {Schedule::all_reduce, 3});
    clear_outputs(trial);
    std::atomic<int> waiting = 2;
    WorldOptions options = over_nccl;
    options.timeout = stays ? 1s : 1000s;
    const std::string words = stays ? "waited 1 s for rank 1 (call 1)" : "rank 1 has left";
    const auto body = [&](World& given) {
      if (given.rank() == 1) {
        while (stays && waiting > 0) std::this_thread::sleep_for(10ms);
        given = World(0, 1, Device::cpu(), [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); },
                      {.heap_bytes = 0});
        return;
      }
      trial.run(given);
      EXPECT_TRUE(refuses([&] { given.synchronize(); }, words, failed));
      --waiting;
    };
    EXPECT_THROW(run_ranks(std::vector(3, gpu), body, options), Error);
    EXPECT_TRUE(is_all_nan(trial.ranks[0].d) && is_all_nan(trial.ranks[2].d));
  }
}

TEST_F(Nccl, FailsAtOnceWhenRanksMakeDifferentCalls) {
  const std::array trials{Trial({.m = 32, .n = 32, .k = 16}, gpu, {}, {Schedule::all_scatter, 2}),
                          Trial({.m = 34, .n = 32, .k = 16}, gpu, {}, {Schedule::all_scatter, 2})};
  clear_outputs(trials[0]);
  const auto body = [&](World& world) { trials.at(world.rank()).run(world); };
  EXPECT_TRUE(refuses([&] { run_ranks({gpu, gpu}, body, over_nccl); }, "differs from rank", failed));
  EXPECT_TRUE(is_all_nan(trials[0].ranks[0].d));
}

TEST_F(Nccl, RefusesWhatNeedsSharedMemory) {
  const Trial trial({.m = 8, .n = 8, .k = 8}, gpu, {}, {Schedule::all_reduce, 2, Strategy::atomic});
  const auto body = [&](World& world) {
    constexpr ErrorKind unsupported = ErrorKind::unsupported;
    const Symmetric memory = world.allocate(DType::f32, {8});
    EXPECT_EQ(memory.on_rank(world.rank()).data, memory.view().data);
    EXPECT_TRUE(refuses([&] { static_cast<void>(memory.on_rank(1 - world.rank())); }, "by NCCL", unsupported));
    EXPECT_TRUE(refuses([&] { static_cast<void>(world.device_handle()); }, "by NCCL", unsupported));
    EXPECT_TRUE(refuses([&] { trial.run(world); }, "NCCL has no atomics", unsupported));
    barrier(world);
  };
  run_ranks({gpu, gpu}, body, over_nccl);
}

}  // namespace
}  // namespace tileweft::test
