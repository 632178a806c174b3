#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/compare.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/stream.hpp"

namespace tileweft::test {
namespace {

struct Indices : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    params.words[ptx::block_index() * threads + ptx::thread_index()] = ptx::block_count() * 100 + ptx::lane_index();
  }
};

TEST_F(Instruction, Indices) {
  EXPECT_EQ(probe<Indices>(Words(192), 3), table(192, [](int i) { return 300 + i % 32; }));
}

struct ClusterIndices : Probe<32, 3> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    if (ptx::elect_one()) params.words[ptx::block_index()] = ptx::cluster_index() * 10 + ptx::block_in_cluster();
  }
};

TEST_F(Instruction, ClusterIndices) { EXPECT_EQ(probe<ClusterIndices>(Words(6), 6), (Words{0, 1, 2, 10, 11, 12})); }

/// Lets the next launch start long before it increments the count.
struct CountSlowly : Probe<32> {
  static constexpr int dependent_launches = 5;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    ptx::prefetch_line(reinterpret_cast<const std::byte*>(params.words));
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    const std::uint32_t count = params.words[ptx::thread_index()];
    for (const std::uint64_t start = ptx::nanoseconds(); ptx::nanoseconds() - start < 200'000;) ptx::pause(1000);
    params.words[ptx::thread_index()] = count + 1;
  }
};

TEST_F(Instruction, DependentLaunchAndPrefetchLine) { EXPECT_EQ(probe<CountSlowly>(Words(32)), Words(32, 5)); }

/// Discards the second of three lines, and writes it anew.
struct DiscardLine : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    if (ptx::lane_index() == 0) ptx::discard_line(reinterpret_cast<std::byte*>(params.words + 32));
    ptx::sync_warp();
    params.words[32 + ptx::lane_index()] = 2;
  }
};

TEST_F(Instruction, DiscardLineSparesItsNeighbours) {
  EXPECT_EQ(probe<DiscardLine>(Words(96, 1)), table(96, [](int i) { return i / 32 == 1 ? 2 : 1; }));
}

/// Goes far ahead and back again, by steps that carry into the high half or borrow from it.
struct Advance : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    auto* const start = reinterpret_cast<std::byte*>(params.words);
    const std::int64_t far = (std::int64_t{ptx::lane_index() + 1} << 32U) - 1;
    std::byte* const ahead = ptx::advance(start, far);
    *reinterpret_cast<std::uint32_t*>(ptx::advance(ahead, std::int64_t{4} * ptx::lane_index() - far)) =
        static_cast<std::uint32_t>((ahead - start) >> 31U);
  }
};

TEST_F(Instruction, Advance) {
  EXPECT_EQ(probe<Advance>(Words(32)), table(32, [](int i) { return 2 * i + 1; }));
}

struct SharedAddress : Probe<32, 2> {
  using Shared = std::array<int, 8>;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    if (ptx::elect_one()) params.words[ptx::block_index()] = ptx::shared_address(&shared[5]);
  }
};

TEST_F(Instruction, SharedAddress) { EXPECT_EQ(probe<SharedAddress>(Words(2)), (Words{1044, (1U << 24U) + 1044})); }

struct Broadcast : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    params.words[ptx::thread_index()] = ptx::broadcast(ptx::thread_index(), 31 - ptx::lane_index() / 2);
  }
};

TEST_F(Instruction, Broadcast) {
  EXPECT_EQ(probe<Broadcast>(Words(64)), table(64, [](int i) { return i / 32 * 32 + 31 - i % 32 / 2; }));
}

struct LoadOnce : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    auto* const vectors = reinterpret_cast<Vector*>(params.words);
    vectors[32 + ptx::lane_index()] = ptx::load_once(vectors[31 - ptx::lane_index()]);
  }
};

TEST_F(Instruction, LoadOnce) {
  EXPECT_EQ(probe<LoadOnce>(table(256, [](int i) { return i; })),
            table(256, [](int i) { return i < 128 ? i : (63 - i / 4) * 4 + i % 4; }));
}

struct CompareLanes : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int lane = ptx::lane_index();
    params.words[lane] = ptx::lanes_with(lane % 4 == 1);
    params.words[32 + lane] = ptx::largest_of_lanes(lane == 7 ? 0x8000'0001U : lane);
  }
};

TEST_F(Instruction, CompareLanes) {
  EXPECT_EQ(probe<CompareLanes>(Words(64)), table(64, [](int i) { return i < 32 ? 0x2222'2222U : 0x8000'0001U; }));
}

struct ExchangeAndCount : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int self = ptx::thread_index();
    params.words[self] = ptx::exchange(self, 5) + 100 * ptx::count_lanes(self < 39);
  }
};

TEST_F(Instruction, ExchangeAndCountLanes) {
  EXPECT_EQ(probe<ExchangeAndCount>(Words(64)), table(64, [](int i) { return (i ^ 5) + (i < 32 ? 3200 : 700); }));
}

struct AllLanes : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    params.words[ptx::thread_index()] = ptx::all_lanes(ptx::thread_index() != 40) ? 1 : 2;
  }
};

TEST_F(Instruction, AllLanes) {
  EXPECT_EQ(probe<AllLanes>(Words(64)), table(64, [](int i) { return 1 + i / 32; }));
}

struct ElectOne : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    for (int round = 0; round < 3; ++round) params.words[ptx::thread_index()] += ptx::elect_one() ? 1 : 0;
  }
};

TEST_F(Instruction, ElectOne) {
  Words words = probe<ElectOne>(Words(64));
  std::sort(words.begin(), words.begin() + 32, std::greater());
  std::sort(words.begin() + 32, words.end(), std::greater());
  EXPECT_EQ(words, table(64, [](int i) { return i % 32 == 0 ? 3 : 0; }));
}

/// Each thread reads what its mirror image within a group wrote. The group's size says which barrier is between.
template <int Group>
struct Mirror : Probe<128, 2> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int self = ptx::block_index() * threads + ptx::thread_index();
    params.words[256 + self] = self;
    if constexpr (Group == 32) ptx::sync_warp();
    if constexpr (Group == 64) ptx::sync_named(1 + ptx::thread_index() / Group, Group);
    if constexpr (Group == 128) ptx::sync_block();
    if constexpr (Group == 256) ptx::sync_cluster();
    params.words[self] = params.words[256 + (self ^ (Group - 1))];
  }
};

Words mirrored(int group) {
  return table(512, [&](int i) { return i < 256 ? i ^ (group - 1) : i - 256; });
}

TEST_F(Instruction, SyncWarp) { EXPECT_EQ(probe<Mirror<32>>(Words(512)), mirrored(32)); }
TEST_F(Instruction, SyncNamed) { EXPECT_EQ(probe<Mirror<64>>(Words(512)), mirrored(64)); }
TEST_F(Instruction, SyncBlock) { EXPECT_EQ(probe<Mirror<128>>(Words(512)), mirrored(128)); }
TEST_F(Instruction, SyncCluster) { EXPECT_EQ(probe<Mirror<256>>(Words(512)), mirrored(256)); }

struct TradeRegisters : Probe<384> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    if (ptx::broadcast(ptx::thread_index(), 0) < 128) {
      ptx::shrink_registers<40>();
      params.words[ptx::thread_index()] = 40;
    } else {
      ptx::grow_registers<232>();
      params.words[ptx::thread_index()] = 232;
    }
  }
};

TEST_F(Instruction, ShrinkAndGrowRegisters) {
  EXPECT_EQ(probe<TradeRegisters>(Words(384)), table(384, [](int i) { return i < 128 ? 40 : 232; }));
}

struct Sleep : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const std::uint64_t start = ptx::nanoseconds();
    while (ptx::nanoseconds() - start < 20'000'000) ptx::pause(1000);
    const std::uint64_t awake = ptx::nanoseconds();
    for (int i = 0; i < 10; ++i) ptx::rest(ptx::opaque(50'000));
    if (ptx::elect_one()) params.words[0] = ptx::nanoseconds() - awake > 100'000 ? 1 : 0;
  }
};

TEST_F(Instruction, NanosecondsPauseAndRest) {
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(probe<Sleep>({0}), Words{1});
  EXPECT_GT(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(19));
}

}  // namespace
}  // namespace tileweft::test
