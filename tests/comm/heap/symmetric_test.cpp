#include "comm/heap/heap.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tileweft/collectives.hpp"
#include "tools/harness/comm/remote.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(SymmetricMemory);
TILEWEFT_SUITE_ON_EACH_DEVICE(RemotePatterns);

std::vector<int> words_of(const World& world, const Tensor& view) {
  std::vector<int> words(view.sizes[0]);
  detail::copy_and_wait(view.device, words.data(), view.data, words.size() * sizeof(int), world.stream());
  return words;
}

TEST_P(SymmetricMemory, IsZeroEvenWhenUsedAgainAndIsSeenByPeers) {
  run_ranks(
      std::vector(3, device()),
      [](World& world) {
        for (int round = 1; round <= 3; ++round) {
          const Symmetric memory = world.allocate(DType::i32, {200'000});
          EXPECT_EQ(words_of(world, memory.view()), std::vector(200'000, 0));
          const std::vector own(200'000, 10 * round + world.rank());
          detail::copy_and_wait(world.device(), memory.data<int>(), own.data(), own.size() * sizeof(int),
                                world.stream());
          barrier(world);
          EXPECT_EQ(words_of(world, memory.on_rank(2)), std::vector(200'000, 10 * round + 2));
        }
      },
      small_heap);
}

TEST_P(SymmetricMemory, AndCallsKeepOutOfEachOthersWay) {
  const Trial trial({.m = 600, .n = 8, .k = 512}, device(), {}, {Schedule::all_gather_a, 2});
  run_ranks(
      {device(), device()},
      [&](World& world) {
        std::optional<Symmetric> memory = world.allocate_bytes(600'000);
        EXPECT_TRUE(refuses([&] { trial.run(world); }, "needs heap_bytes = 1214464 (1.16 MiB with the symmetric",
                            ErrorKind::out_of_memory));
        memory.reset();
        trial.run(world);
        EXPECT_TRUE(refuses([&] { memory = world.allocate_bytes(600'000); }, "needs heap_bytes = 1214464",
                            ErrorKind::out_of_memory));
      },
      small_heap);
  EXPECT_TRUE(trial.is_right());
}

TEST_P(SymmetricMemory, OnWhichRanksDisagreeIsRefusedOnAll) {
  run_ranks(
      std::vector(3, device()),
      [](World& world) {
        const Dims sizes = world.rank() == 2 ? Dims{8, 4} : Dims{4, 8};
        EXPECT_TRUE(refuses([&] { static_cast<void>(world.allocate(DType::f16, sizes)); },
                            "rank 2 asks for f16 [8, 4], but rank 0 for f16 [4, 8]"));
        EXPECT_EQ(world.allocate(DType::f16, {0}).view().sizes, Dims{0});
      },
      small_heap);
}

TEST(Heap, NeverGivesOutAByteTwice) {
  struct Held {
    std::size_t bytes;
    std::shared_ptr<int> holder;
  };
  Dice dice(0);
  detail::comm::Heap heap(100'000);
  heap.stage(10'001);
  std::map<std::size_t, Held> held;
  int taken = 0;
  for (int step = 0; step < 2000; ++step) {
    if (!held.empty() && dice.flip())
      held.erase(std::next(held.begin(), dice.between(0, static_cast<int>(held.size()) - 1)));
    heap.reclaim(heap.holdings());
    const Held next{static_cast<std::size_t>(dice.between(1, 20'000)), std::make_shared<int>()};
    if (const std::optional<std::size_t> offset = heap.take(next.bytes, next.holder))
      taken += held.emplace(*offset, next).second ? 1 : -9999;
    std::size_t end = 10'001;
    for (const auto& [offset, block] : held) ASSERT_LE(std::exchange(end, offset + block.bytes), offset);
    ASSERT_LE(end, 100'000);
  }
  EXPECT_GT(taken, 500);
}

void expect_right(const std::vector<Device>& devices, const RemoteSpec& spec, Link link = Link::direct) {
  const auto body = [&](World& world) {
    const Verdict verdict = run_remote(world, spec).verdict;
    EXPECT_TRUE(verdict.passed() && verdict.checked > 0)
        << static_cast<int>(spec.pattern) << ": " << verdict.first_wrong;
  };
  run_ranks(devices, body,
            {.heap_bytes = spec.heap_bytes(static_cast<int>(devices.size())),
             .sm_limit = gpu_is_emulated() ? 1 : 0,
             .link = link});
}

TEST_P(RemotePatterns, AreRightAtAnyRankCount) {
  for (const int ranks : {1, 3}) {
    for (int pattern = 0; pattern <= static_cast<int>(RemotePattern::message); ++pattern)
      expect_right(std::vector(ranks, device()), {static_cast<RemotePattern>(pattern), 40'016});
  }
  for (const Addend addend : {Addend::bf16, Addend::f32, Addend::i32, Addend::i64})
    expect_right({device(), device()}, {RemotePattern::atomic_add, 4096, addend});
}

TEST_P(RemotePatterns, RunOverHostMemoryButForAtomics) {
  expect_right({device(), device()}, {RemotePattern::message, 40'016}, Link::host);
  if (!device().is_cuda()) return;
  EXPECT_TRUE(refuses([] { expect_right({device()}, {RemotePattern::atomic_add, 4096}, Link::host); },
                      "needs native atomics", ErrorKind::unsupported));
}

}  // namespace
}  // namespace tileweft::test
