// The emulator must catch these broken kernels. Some of them would pass on a GPU.

#include "tests/emulator/scheduler.hpp"
#include "tests/instructions/one_warp.hpp"
#include "tests/support/errors.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/convert.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::test {
namespace {

template <WarpBody Body>
void expect_fault(const std::string& words, int blocks = 1) {
  const auto launch_often = [&] {
    for (int attempt = 0; attempt < 20; ++attempt) run_warps(Body, blocks);
  };
  EXPECT_DEATH(launch_often(), words);
}

void start_wgmma(std::array<float, 64>& sums, Memories& shared) {
  ptx::wgmma<128, Half::f16, Major::k, Major::k>(sums, shared.tile.descriptor(0, 0), shared.tile.descriptor(0, 0),
                                                 false);
  ptx::wgmma_commit();
}

void read_past_the_end(const ProbeParams& params, Memories& /*shared*/) { params.words[0] = params.words[512]; }
void write_past_shared(const ProbeParams& /*params*/, Memories& shared) { (&shared)[1].tile.storage.vector(0, 0) = {}; }
void misalign(const ProbeParams& params, Memories& /*shared*/) { *reinterpret_cast<Vector*>(params.words + 1) = {}; }

TEST(EmulatorDeathTest, ReportsStrayAccesses) {
  expect_fault<read_past_the_end>("global memory .* out of bounds");
  expect_fault<write_past_shared>("shared memory is out of bounds");
  expect_fault<misalign>("misaligned address");
}

void skip_wgmma_fence(const ProbeParams& /*params*/, Memories& shared) {
  std::array<float, 64> sums{};
  start_wgmma(sums, shared);
}

void touch_accumulator(const ProbeParams& /*params*/, Memories& shared) {
  std::array<float, 64> sums{};
  ptx::wgmma_fence();
  start_wgmma(sums, shared);
  sums[3] = ptx::widen<Half::f16>(0);
  ptx::wgmma_wait<0>();
}

void diverge(const ProbeParams& /*params*/, Memories& /*shared*/) {
  if (ptx::lane_index() < 7) ptx::sync_warp();
  ptx::sync_warp();
}

TEST(EmulatorDeathTest, ReportsMisuseOfWarpWideCalls) {
  expect_fault<skip_wgmma_fence>("no wgmma_fence");
  expect_fault<touch_accumulator>("an accumulator was written while wgmma had it");
  expect_fault<diverge>("the warp has diverged");
}

void expect_too_much(const ProbeParams& params, Memories& shared) {
  start_load(params, shared, 2048);
  ptx::wait(shared.barrier, 0);
}

void wait_for_a_later_block(const ProbeParams& params, Memories& /*shared*/) {
  std::uint64_t& flag = *reinterpret_cast<std::uint64_t*>(params.words);
  if (ptx::block_index() == 1 && ptx::lane_index() == 0) ptx::store_release(flag, 1);
  while (ptx::load_acquire(flag) == 0) ptx::pause(100);
}

TEST(EmulatorDeathTest, SaysWhoWaitsForWhat) {
  expect_fault<expect_too_much>("block 0: 32 threads from 0 wait for the mbarrier at byte 16384 at .*faults_test");
  expect_fault<wait_for_a_later_block>("block 0: 32 threads from 0 wait for a signal", 2);
}

struct Impatient : Probe<32> {
  static constexpr int dependent_launches = 1;
  static void run(const Params& params, Shared& /*shared*/) { params.words[0] = 1; }
};

TEST(EmulatorDeathTest, ReportsADependentThatDoesNotWait) {
  EXPECT_DEATH(probe<Impatient>(Words(1)), "before waiting for the earlier kernel");
}

struct DrawTickets : Probe<64> {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    params.words[1 + ptx::increment_global(*reinterpret_cast<int*>(params.words))] =
        ptx::block_index() * threads + ptx::thread_index();
  }
};

TEST(Emulator, RepeatsAnInterleavingFromItsSeed) {
  const auto order_with = [](std::uint64_t seed) {
    emulator::set_seed(seed);
    return probe<DrawTickets>(Words(257), 4);
  };
  const Words first = order_with(1);
  EXPECT_NE(order_with(2), first);
  EXPECT_EQ(order_with(1), first);
}

TEST(Emulator, KeepsTheDriversLimitsOnTensorMaps) {
  alignas(16) std::array<std::byte, 32> data{};
  const auto refused = [](const TensorMapLayout& layout, const std::string& words) {
    return refuses([&] { driver::encode_tensor_map(0, layout); }, words, ErrorKind::driver);
  };
  EXPECT_TRUE(refused({&data[8], 2, {8, 1, 1}, {16, 16}, {64, 8}}, "multiple of 16 bytes"));
  EXPECT_TRUE(refused({data.data(), 2, {8, 0, 1}, {16, 16}, {64, 8}}, "sizes"));
  EXPECT_TRUE(refused({data.data(), 2, {8, 1, 1}, {24, 16}, {64, 8}}, "strides"));
  EXPECT_TRUE(refused({data.data(), 2, {8, 1, 1}, {16, 16}, {64, 257}}, "1 to 256"));
  EXPECT_TRUE(refused({data.data(), 2, {8, 1, 1}, {16, 16}, {128, 8}}, "swizzle"));
}

}  // namespace
}  // namespace tileweft::test
