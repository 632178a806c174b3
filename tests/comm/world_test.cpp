#include <cmath>
#include <future>
#include <latch>
#include <stdexcept>
#include <thread>

#include "comm/bootstrap/thread_group.hpp"
#include "distributed/common/route.hpp"
#include "runtime/driver/context.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tileweft/collectives.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;

TILEWEFT_SUITE_ON_EACH_DEVICE(Worlds);
using WorldsOnAGpu = OnGpu;

constexpr ErrorKind failed = ErrorKind::world_failed;
constexpr WorldOptions patient{.heap_bytes = 1U << 20U, .timeout = 1000s};

void run_and_wait(const Trial& trial, World& world) {
  trial.run(world, {world.stream(), {}, 4});
  world.synchronize();
}

TEST_P(Worlds, NameARankThatNeverArrives) {
  for (const Sharding& sharding : every_strategy(3)) {
    // An i8 operand has no NaN of its own to pass on.
    const DType dtype =
        sharding.strategy == Strategy::unfused || sharding.strategy == Strategy::pull ? DType::i8 : DType::bf16;
    const Trial trial({.m = 30, .n = 30, .k = 30, .dtype = dtype}, device(), {}, sharding);
    clear_outputs(trial);
    const auto body = [&](World& world) {
      if (world.rank() == 1) return;
      EXPECT_TRUE(refuses([&] { run_and_wait(trial, world); }, "waited 0.1 s for rank 1 (call 1)", failed));
      EXPECT_TRUE(refuses([&] { trial.run(world); }, "can no longer be used", failed));
    };
    EXPECT_TRUE(refuses([&] { run_ranks(std::vector(3, device()), body, {1U << 20U, 100ms}); }, "for rank 1", failed));
    for (const int rank : {0, 2}) {
      const std::vector<float> d = values_of(trial.ranks[rank].d);
      const std::size_t middle = d.size() / 2 + trial.ranks[rank].d.view().sizes[-1] / 2;
      EXPECT_TRUE(std::isnan(d[middle])) << "this output needs rank 1's data; " << detail::name_of(sharding.strategy);
    }
  }
  const Trial afterwards({.m = 30, .n = 30, .k = 30}, device(), {}, {Schedule::all_gather_a, 2});
  run_ranks({device(), device()}, [&](World& world) { afterwards.run(world); }, patient);
  EXPECT_TRUE(afterwards.is_right());
}

TEST_P(Worlds, FailAtOnceWhenRanksMakeDifferentCalls) {
  const auto trial_of = [](int m, Schedule schedule) {
    return Trial({.m = m, .n = 32, .k = 16}, device(), {}, {schedule, 2});
  };
  const Trial usual = trial_of(32, Schedule::reduce_scatter_a);
  for (const Trial& odd : {trial_of(34, Schedule::reduce_scatter_a), trial_of(32, Schedule::reduce_scatter_b),
                           trial_of(32, Schedule::all_gather_a), trial_of(32, Schedule::all_reduce)}) {
    clear_outputs(usual);
    const auto body = [&](World& world) { run_and_wait(world.rank() == 0 ? usual : odd, world); };
    EXPECT_TRUE(refuses([&] { run_ranks({device(), device()}, body, patient); }, "differs from rank", failed));
    EXPECT_TRUE(is_all_nan(usual.ranks[0].d));
  }
}

TEST_P(Worlds, ReleaseTheOthersWhenARankThrows) {
  const Trial trial({.m = 30, .n = 30, .k = 30}, device(), {}, {Schedule::reduce_scatter_a, 2});
  const auto body = [&](World& world) {
    if (world.rank() == 1) {
      std::this_thread::sleep_for(50ms);
      throw std::logic_error("the cause");
    }
    EXPECT_TRUE(refuses([&] { run_and_wait(trial, world); }, "rank 1 has left", failed));
  };
  EXPECT_THROW(run_ranks({device(), device()}, body, patient), std::logic_error);
}

TEST_P(Worlds, ReportAFailureOnceWhenTheyEnd) {
  std::latch has_failed(4);
  const auto body = [&](World& world) {
    const int rank = world.rank();
    if (rank == 0) world.abandon();
    has_failed.arrive_and_wait();
    if (rank == 1) {
      EXPECT_TRUE(refuses([&] { world.check(); }, "rank 0 has left", failed));
    } else if (rank == 2) {
      EXPECT_TRUE(refuses([&] { world.close(); }, "rank 0 has left", failed));
    } else if (rank == 3) {
      const World dropped = std::move(world);
      return;
    }
    world.close();
    EXPECT_TRUE(refuses([&] { world.check(); }, "closed"));
  };
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(run_ranks(std::vector(4, device()), body, patient));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex("tileweft: rank 3 dropped a world that had failed[^\n]*rank 0 has left[^\n]*\n"));
}

TEST_F(WorldsOnAGpu, ReportALastCallThatFailsOnAnotherStream) {
  const std::shared_ptr stream = detail::driver::create_stream(gpu.index);
  for (const bool is_replayed : {false, true}) {
    for (const bool closes : {false, true}) {
      std::function<void()> call;
      const auto body = [&](World& world) {
        if (world.rank() == 1) return;
        call = [&] { barrier(world, {}, stream.get()); };
        if (is_replayed) call = detail::driver::capture(gpu.index, stream.get(), call);
        call();
        if (!closes) return;
        EXPECT_TRUE(refuses([&] { world.close(); }, "waited 0.2 s for rank 1", failed));
      };
      EXPECT_TRUE(refuses([&] { run_ranks({gpu, gpu}, body, {1U << 20U, 200ms}); }, "for rank 1", failed));
    }
  }
}

TEST_F(WorldsOnAGpu, LeaveAThreadThatHadNoContextWithNone) {
  const auto use_everything = [] {
    const Trial trial({.m = 30, .n = 30, .k = 31}, gpu, {}, {Schedule::all_reduce, 1, Strategy::two_shot});
    World world(0, 1, gpu, [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); }, patient);
    trial.run(world);
    detail::driver::capture(gpu.index, world.stream(), [&] { trial.run(world); })();
    world.close();
    EXPECT_TRUE(trial.is_right());
  };
  std::async(std::launch::async, [&] {
    use_everything();
    EXPECT_EQ(detail::driver::current_context(), nullptr);
  }).get();
}

TEST_P(Worlds, ShareOneRanksSetUpErrorWithAll) {
  const auto expect_on_both = [](const WorldOptions& second, const std::string& words, ErrorKind kind,
                                 const WorldOptions& first = patient) {
    detail::comm::ThreadGroup group(2, 1000);
    const auto join = [&](int rank) {
      const auto meet = [&](auto mine, auto all) { group.all_gather(rank, mine, all); };
      return refuses([&] { const World world(rank, 2, device(), meet, rank == 0 ? first : second); }, words, kind);
    };
    auto other = std::async(std::launch::async, join, 1);
    EXPECT_TRUE(join(0));
    EXPECT_TRUE(other.get());
  };
  expect_on_both({.heap_bytes = 4096, .timeout = 1000s}, "heap_bytes is 4096 on rank 1", ErrorKind::invalid_argument);
  expect_on_both({.timeout = -1s}, "must be positive (on rank 1)", ErrorKind::invalid_argument);
  const WorldOptions vast{.heap_bytes = std::size_t{1} << 47U};
  expect_on_both(vast, "too little", ErrorKind::out_of_memory, vast);
}

TEST_P(Worlds, RefuseRanksOfAnotherBuild) {
  const auto meet = [](std::span<const std::byte> own, std::span<std::byte> all) {
    std::ranges::copy(own, std::ranges::copy(own, all.begin()).out);
    all[own.size()] = std::byte{'9'};
  };
  for (const int rank : {0, 1})
    EXPECT_TRUE(refuses([&] { const World world(rank, 2, device(), meet); }, "rank 1 runs Tileweft 9."));
}

TEST_P(Worlds, CanBeMoved) {
  const auto alone = [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); };
  std::vector<World> worlds;
  worlds.emplace_back(0, 1, device(), alone, patient);
  World moved(0, 1, device(), alone, {.heap_bytes = 0});
  moved = std::move(worlds[0]);
  EXPECT_EQ(moved.heap_bytes(), patient.heap_bytes);
  EXPECT_TRUE(refuses([&] { worlds[0].check(); }, "moved from"));
  EXPECT_TRUE(refuses([&] { const World world(1, 1, device(), alone); }, "rank is 1, but must be from 0 to 0"));
}

TEST(ThreadGroup, NamesARankThatNeverJoins) {
  detail::comm::ThreadGroup group(2, 0.01);
  EXPECT_TRUE(refuses([&] { group.all_gather(0); }, "rank 0 waited 0.01 s for rank 1", failed));
  EXPECT_TRUE(refuses([&] { group.all_gather(1); }, "for rank 1", failed));
}

}  // namespace
}  // namespace tileweft::test
