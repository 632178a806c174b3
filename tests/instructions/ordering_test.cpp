// The race detector's rules, one at a time. Each kernel is right with one of its steps, and races without it.

#include "tests/emulator/scheduler.hpp"
#include "tests/instructions/one_warp.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/modify.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::test {
namespace {

bool is_sound = true;

template <int ClusterBlocks = 1>
void expect_race_unless_sound(WarpBody body, const std::string& words = "nothing orders") {
  is_sound = true;
  for (int seed = 0; seed < 8; ++seed) {
    emulator::set_seed(seed);
    run_warps<ClusterBlocks>(body);
  }
  is_sound = false;
  EXPECT_DEATH(run_warps<ClusterBlocks>(body), words);
}

std::uint32_t& first_word(Memories& shared) { return shared.tile.storage.vector(0, 0).words[0]; }
std::uint64_t& flag_of(const ProbeParams& params) { return *reinterpret_cast<std::uint64_t*>(params.words + 256); }

constexpr int first_line = __LINE__;
void pass_between_lanes(const ProbeParams& params, Memories& shared) {
  if (ptx::lane_index() == 3) first_word(shared) += 1;
  is_sound ? ptx::sync_warp() : static_cast<void>(ptx::all_lanes(ptx::elect_one()));
  if (ptx::lane_index() == 5) params.words[0] = first_word(shared);
}

TEST(OrderingDeathTest, AReportNamesBothLinesThoughOneStoreFollowsALoad) {
  expect_race_unless_sound(pass_between_lanes,
                           fmt::format("a read by thread 5 in block 0 [^\n]*ordering_test.cpp:{}\n"
                                       "  an earlier write by thread 3 in block 0 [^\n]*ordering_test.cpp:{}\n",
                                       first_line + 4, first_line + 2));
}

TEST(OrderingDeathTest, LanesMayShareAWordButNotAByte) {
  expect_race_unless_sound([](const ProbeParams& params, Memories& /*shared*/) {
    reinterpret_cast<std::uint16_t*>(params.words)[is_sound ? ptx::lane_index() : ptx::lane_index() % 31] = 1;
  });
}

TEST(OrderingDeathTest, AWriteMustFollowEveryRead) {
  expect_race_unless_sound<8>([](const ProbeParams& params, Memories& shared) {
    const bool reads_late = !is_sound && ptx::block_index() == 1 && ptx::lane_index() == 9;
    const std::uint32_t early = params.words[0];
    ptx::sync_cluster();
    (&first_word(shared))[ptx::lane_index()] = reads_late ? params.words[0] : early;
    if (ptx::block_index() == 7 && ptx::lane_index() == 0) params.words[0] = 1;
  });
}

TEST(OrderingDeathTest, TheHalvesOfAClusterBarrierOrderOnlySharedMemory) {
  expect_race_unless_sound<2>([](const ProbeParams& params, Memories& /*shared*/) {
    if (ptx::block_index() == 0) params.words[ptx::lane_index()] = 1;
    if (is_sound) ptx::sync_cluster();
    ptx::arrive_in_cluster();
    ptx::wait_for_cluster();
    if (ptx::block_index() == 1) params.words[ptx::lane_index()] = 2;
  });
}

/// Block 0 writes a word and then calls `send`. Block 1 calls `has_come` until it is true, and then reads the word.
void pass_message(const ProbeParams& params, const auto& send, const auto& has_come) {
  if (ptx::lane_index() != 0) return;
  if (ptx::block_index() == 0) {
    params.words[0] = 1;
    return send(flag_of(params));
  }
  while (!has_come(flag_of(params))) ptx::pause(0);
  params.words[1] = params.words[0];
}

void release(std::uint64_t& flag) { ptx::store_release(flag, 1); }
bool acquires(std::uint64_t& flag) { return ptx::load_acquire(flag) != 0; }

TEST(OrderingDeathTest, AFenceReleasesOrAcquiresWithinItsScope) {
  expect_race_unless_sound<2>([](const ProbeParams& params, Memories& /*shared*/) {
    const auto send = [](std::uint64_t& flag) {
      is_sound ? ptx::fence<Scope::gpu>() : ptx::fence<Scope::block>();
      ptx::store_relaxed(flag, 1);
    };
    pass_message(params, send, acquires);
  });
  expect_race_unless_sound<2>([](const ProbeParams& params, Memories& /*shared*/) {
    pass_message(params, release, [](std::uint64_t& flag) {
      if (!is_sound) ptx::fence<Scope::gpu>();
      const bool has_come = ptx::load_relaxed(flag) != 0;
      if (is_sound) ptx::fence<Scope::gpu>();
      return has_come;
    });
  });
}

TEST(OrderingDeathTest, AnAtomicContinuesAReleaseButAnotherThreadsStoreEndsIt) {
  expect_race_unless_sound<3>([](const ProbeParams& params, Memories& /*shared*/) {
    if (ptx::block_index() < 2)
      return pass_message(params, release, [](auto& flag) { return ptx::load_relaxed(flag) == 2 && acquires(flag); });
    if (ptx::lane_index() != 0) return;
    while (ptx::load_relaxed(flag_of(params)) == 0) ptx::pause(0);
    if (is_sound) ptx::modify<Change::add, Scope::gpu, std::uint64_t>(flag_of(params), 1, 0);
    if (!is_sound) ptx::store_relaxed(flag_of(params), 2);
  });
}

TEST(OrderingDeathTest, AtomicsRaceUnlessTheirScopesIncludeEachOther) {
  expect_race_unless_sound<2>(
      [](const ProbeParams& params, Memories& /*shared*/) {
        if (is_sound || ptx::block_index() == 0) ptx::modify<Change::add, Scope::gpu>(params.words[0], 1U, 0U);
        if (!is_sound && ptx::block_index() == 1) ptx::modify<Change::add, Scope::block>(params.words[0], 1U, 0U);
      },
      "at block scope");
}

TEST(OrderingDeathTest, ACopyMustBeAwaited) {
  expect_race_unless_sound([](const ProbeParams& params, Memories& shared) {
    start_load(params, shared);
    if (is_sound) ptx::wait(shared.barrier, 0);
    params.words[256 + ptx::lane_index()] = first_word(shared);
    ptx::wait(shared.barrier, 0);
  });
  expect_race_unless_sound([](const ProbeParams& params, Memories& shared) {
    if (ptx::lane_index() != 0) return;
    ptx::copy_async(shared.tile.storage.vector(0, 0), reinterpret_cast<const std::byte*>(params.words), true);
    ptx::commit_copies();
    is_sound ? ptx::wait_for_groups<0>() : ptx::wait_for_groups<1>();
    params.words[256] = first_word(shared);
    ptx::wait_for_copies();
  });
}

TEST(OrderingDeathTest, TmaNeedsAProxyFenceAfterOrdinaryAccesses) {
  expect_race_unless_sound(
      [](const ProbeParams& params, Memories& shared) {
        params.words[256 + ptx::lane_index()] = first_word(shared);
        if (is_sound || ptx::lane_index() != 7) ptx::fence_shared_for_tma();
        ptx::sync_warp();
        start_load(params, shared);
        ptx::wait(shared.barrier, 0);
      },
      "shared memory: no proxy fence");
  expect_race_unless_sound(
      [](const ProbeParams& params, Memories& shared) {
        params.words[ptx::lane_index()] = 1;
        ptx::sync_warp();
        is_sound ? ptx::fence_global_for_tma() : ptx::fence_shared_for_tma();
        start_load(params, shared);
        ptx::wait(shared.barrier, 0);
      },
      "global memory: no proxy fence");
}

TEST(OrderingDeathTest, WgmmaReadsUntilItIsAwaited) {
  expect_race_unless_sound([](const ProbeParams& /*params*/, Memories& shared) {
    std::array<float, 64> sums{};
    const std::uint64_t tile = shared.tile.descriptor(0, 0);
    ptx::wgmma_fence();
    ptx::wgmma<128, Half::f16, Major::k, Major::k>(sums, tile, tile, false);
    ptx::wgmma_commit();
    is_sound ? ptx::wgmma_wait<0>() : ptx::wgmma_wait<1>();
    if (ptx::lane_index() == 0) first_word(shared) = 0;
    ptx::wgmma_wait<0>();
  });
}

TEST(OrderingDeathTest, AnMbarrierMustBeInitialisedBeforeAnotherBlockUsesIt) {
  expect_race_unless_sound<2>(
      [](const ProbeParams& /*params*/, Memories& shared) {
        if (is_sound) ptx::sync_cluster();
        if (ptx::block_index() == 1 && ptx::elect_one()) ptx::arrive_in_block(shared.barrier, 0);
        if (ptx::block_index() == 0) ptx::wait(shared.barrier, 0);
      },
      "nothing orders|has not initialised");
}

/// Each launch reads, as a constant, what the launch before the previous one wrote.
struct ReadEarly : Probe<32> {
  static constexpr int dependent_launches = 3;
  static inline int launches = 0;

  static void run(const Params& params, Shared& /*shared*/) {
    if (ptx::lane_index() != 0) return;
    const int number = launches++ % dependent_launches;
    ptx::expect_only_constants();
    const std::uint32_t early = params.words[number];
    if (!is_sound) ptx::let_next_kernel_start();
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    params.words[number + 2] = early + 1;
  }
};

TEST(OrderingDeathTest, UnderPdlAKernelKnowsOnlyWhatItsPredecessorWaitedFor) {
  is_sound = true;
  EXPECT_EQ(probe<ReadEarly>(Words(5)), (Words{0, 0, 1, 1, 2}));
  is_sound = false;
  EXPECT_DEATH(probe<ReadEarly>(Words(5)), "nothing orders");
}

}  // namespace
}  // namespace tileweft::test
