#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/convert.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/reduce.hpp"

namespace tileweft::test {
namespace {

/// Block 0 writes a word and signals; block 1 waits, and copies the word. Only the release orders the two.
template <bool Ordered>
struct Signal : Probe<32, 2> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    std::uint64_t& flag = *reinterpret_cast<std::uint64_t*>(params.words);
    if (ptx::thread_index() != 0) return;
    if (ptx::block_index() == 0) {
      params.words[2] = 42;
      Ordered ? ptx::store_release(flag, 0x700000005) : ptx::store_relaxed(flag, 0x700000005);
      return;
    }
    while ((Ordered ? ptx::load_acquire(flag) : ptx::load_relaxed(flag)) != 0x700000005) ptx::pause(100);
    params.words[3] = Ordered ? params.words[2] : 1;
  }
};

TEST_F(Instruction, StoreReleaseAndLoadAcquire) { EXPECT_EQ(probe<Signal<true>>(Words(4)), (Words{5, 7, 42, 42})); }
TEST_F(Instruction, StoreAndLoadRelaxed) { EXPECT_EQ(probe<Signal<false>>(Words(4)), (Words{5, 7, 42, 1})); }

/// Every thread draws a ticket, and marks it.
template <bool Ordered>
struct Tickets : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    int& counter = *reinterpret_cast<int*>(params.words);
    params.words[1 + (Ordered ? ptx::increment_global(counter) : ptx::increment_relaxed(counter))] += 1;
  }
};

TEST_F(Instruction, IncrementGlobalAndRelaxed) {
  const Words drawn = table(193, [](int i) { return i == 0 ? 192 : 1; });
  EXPECT_EQ(probe<Tickets<true>>(Words(193), 3), drawn);
  EXPECT_EQ(probe<Tickets<false>>(Words(193), 3), drawn);
}

/// The second warp's threads each write a word and count it twice. The first thread waits for the count, and adds them.
struct Counted : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    int& counter = *reinterpret_cast<int*>(params.words);
    const int thread = ptx::thread_index();
    if (thread >= warp_size) {
      params.words[2 + thread - warp_size] = 1;
      ptx::add_to_counter(counter, 2);
    }
    if (thread > 0) return;
    while (ptx::read_counter(counter) < 2 * warp_size) ptx::pause(20);
    for (int i = 0; i < warp_size; ++i) params.words[1] += params.words[2 + i];
  }
};

TEST_F(Instruction, AddToCounterAndReadCounter) {
  EXPECT_EQ(probe<Counted>(Words(34)), table(34, [](int i) { return i < 2 ? 64 >> i : 1; }));
}

/// Every thread adds to one vector of floats, and to one of integers.
struct AddVectors : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    auto* vectors = reinterpret_cast<Vector*>(params.words);
    ptx::add_floats(vectors[0], {{0x3F800000, 0xC0000000, 0x3F000000, 0}});
    ptx::add_integers(vectors[1], {{1, ~0U, 1U << 26U, 3}});
  }
};

TEST_F(Instruction, AddFloatsAndIntegers) {
  EXPECT_EQ(probe<AddVectors>(Words(8), 2), (Words{0x43000000, 0xC3800000, 0x42800000, 0, 128, ~127U, 0, 384}));
}

template <Half Type>
struct Pack : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const float value = reinterpret_cast<const float*>(params.words)[ptx::thread_index() % 6];
    ptx::sync_warp();
    if (ptx::thread_index() < 6) params.words[ptx::thread_index()] = ptx::pack<Type>(value, -2.0F);
  }
};

TEST_F(Instruction, Pack) {
  // Ties to even each way for f16, a tie for bf16, too large for f16, subnormal in f16, and NaN.
  const Words floats{0x3F801000, 0x3F803000, 0x3F818000, 0x47800000, 0x33C00000, 0xFFC00001};
  EXPECT_EQ(probe<Pack<Half::f16>>(floats),
            (Words{0xC0003C00, 0xC0003C02, 0xC0003C0C, 0xC0007C00, 0xC0000002, 0xC0007FFF}));
  EXPECT_EQ(probe<Pack<Half::bf16>>(floats),
            (Words{0xC0003F80, 0xC0003F80, 0xC0003F82, 0xC0004780, 0xC00033C0, 0xC0007FFF}));
}

template <Half Type>
struct Widen : Probe<32> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int i = ptx::thread_index();
    if (i < 3) reinterpret_cast<float*>(params.words)[i] = ptx::widen<Type>(params.words[i]);
  }
};

TEST_F(Instruction, Widen) {
  EXPECT_EQ(probe<Widen<Half::f16>>({0xC000, 0x0001, 0x7C00}), (Words{0xC0000000, 0x33800000, 0x7F800000}));
  EXPECT_EQ(probe<Widen<Half::bf16>>({0xC000, 0x0001, 0x7F80}), (Words{0xC0000000, 0x00010000, 0x7F800000}));
}

/// Between the lanes' registers, four words each, and 32 rows that the lanes name in reverse.
template <bool Store>
struct Matrices : Probe<32> {
  using Shared = std::array<Vector, 32>;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int lane = ptx::lane_index();
    Vector& own = reinterpret_cast<Vector*>(params.words)[lane];
    if constexpr (Store) {
      ptx::store_matrices(shared[31 - lane], own.words);
      ptx::sync_warp();
      own = shared[lane];
    } else {
      shared[lane] = own;
      ptx::sync_warp();
      own.words = ptx::load_matrices(shared[31 - lane]);
    }
  }
};

const Words counting = table(128, [](int i) { return i; });
/// For each register, lane by lane, its word in shared memory.
const Words matrix_places = table(128, [](int i) { return (31 - (i % 4 * 8 + i / 16)) * 4 + i / 4 % 4; });

TEST_F(Instruction, StoreMatrices) { EXPECT_EQ(probe<Matrices<true>>(matrix_places), counting); }
TEST_F(Instruction, LoadMatrices) { EXPECT_EQ(probe<Matrices<false>>(counting), matrix_places); }

/// Two warps take turns, through several phases of two barriers.
struct TakeTurns : Probe<64> {
  using Shared = std::array<Mbarrier, 2>;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    if (ptx::thread_index() < 2) ptx::init(shared[ptx::thread_index()], warp_size);
    ptx::sync_block();
    const int warp = ptx::thread_index() / warp_size;
    for (int round = 0; round < 4; ++round) {
      ptx::wait(shared[warp], (round + 1 - warp) % 2);
      std::uint32_t& digits = params.words[ptx::lane_index()];
      digits = digits * 10 + warp + 1;
      ptx::arrive(shared[1 - warp]);
    }
  }
};

TEST_F(Instruction, MbarrierInitArriveAndWait) { EXPECT_EQ(probe<TakeTurns>(Words(32)), Words(32, 12121212)); }

/// Block 1's barrier needs an arrival from every thread of both blocks.
struct ArriveAcross : Probe<32, 2> {
  using Shared = Mbarrier;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    if (ptx::thread_index() == 0) ptx::init(shared, 2 * threads);
    ptx::fence_barrier_init();
    ptx::sync_cluster();
    ptx::arrive_in_block(shared, 1);
    ptx::wait(shared, 1 - ptx::block_index());
    if (ptx::elect_one()) params.words[ptx::block_index()] = 1;
    ptx::sync_cluster();
  }
};

TEST_F(Instruction, ArriveInBlockAndFenceBarrierInit) { EXPECT_EQ(probe<ArriveAcross>(Words(2)), Words(2, 1)); }

struct TellNextBlock : Probe<32, 4> {
  struct Shared {
    std::array<Vector, threads> told;
    Mbarrier full;
  };
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    if (ptx::thread_index() == 0) ptx::init(shared.full, threads);
    ptx::fence_barrier_init();
    ptx::arrive_in_cluster();
    const std::uint32_t self = ptx::block_index() * threads + ptx::thread_index();
    Vector& place = shared.told[ptx::thread_index()];
    ptx::wait_for_cluster();
    // The first block is told nothing, and leaves at once.
    if (ptx::block_index() < 3) ptx::store_in_block(place, {{1000, 0, 0, self}}, shared.full, ptx::block_index() + 1);
    if (ptx::block_index() == 0) return;
    ptx::arrive_expecting(shared.full, sizeof place);
    ptx::wait(shared.full, 0);
    params.words[self] = place.words[0] + place.words[3];
  }
};

TEST_F(Instruction, StoreInBlockAndTheHalvesOfSyncCluster) {
  EXPECT_EQ(probe<TellNextBlock>(Words(128)), table(128, [](int i) { return i < 32 ? 0 : 1000 + i - 32; }));
}

}  // namespace
}  // namespace tileweft::test
