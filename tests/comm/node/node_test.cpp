// One machine with several GPUs.

#include "tests/comm/node/node.hpp"

#include <cstdlib>
#include <future>
#include <latch>
#include <optional>

#include "comm/state.hpp"
#include "runtime/driver/context.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tileweft/collectives.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;
using OneMachine = OnGpu;

Trial sum_on(const std::vector<Device>& devices, Strategy strategy = Strategy::automatic) {
  return {
      {.m = 300, .n = 270, .k = 40}, devices, {}, {Schedule::all_reduce, static_cast<int>(devices.size()), strategy}};
}

/// Runs a sum on all GPUs, and returns the size of the world's domains.
int domain_size_on(const Node& node, const WorldOptions& options = small_heap) {
  const ScopedNode scope(node);
  const Trial trial = sum_on(all_gpus());
  std::atomic<int> size = 0;
  const auto body = [&](World& world) {
    trial.run(world, {world.stream(), {}, 2});
    size = detail::comm::WorldState::of(world).domain_size;
    EXPECT_EQ(world.transport() == Transport::nccl, size < world.size());
  };
  run_ranks(all_gpus(), body, options);
  EXPECT_TRUE(trial.is_right());
  return size;
}

TEST_F(OneMachine, ARankMakesNoContextOnAnotherGpu) {
  const ScopedNode node(machines_of(1, 3));
  const std::vector devices{Device::cuda(1), Device::cuda(2)};
  std::async(std::launch::async, [&] {
    EXPECT_TRUE(computes_in_world(sum_on(devices)));
    EXPECT_EQ(detail::driver::current_context(), nullptr);
    const detail::driver::OnGpu own(2);
    EXPECT_TRUE(sum_on({devices[0]}).ranks[0].d.gaps_are_intact());
    EXPECT_EQ(detail::driver::current_gpu(), 2);
  }).get();
  EXPECT_EQ(usage().contexts, (std::set{1, 2}));
}

TEST_F(OneMachine, RanksThatSeeOnlyTheirOwnGpuFindOutWhatTheyCanMap) {
  Node node = machines_of(1, 4);
  for (int own = 0; emulator::Gpu& each : node.gpus) each.visible_devices = {own++};
  EXPECT_EQ(domain_size_on(node), 4);
  for (const int near : {0, 1}) {
    for (const int far : {2, 3}) node.links[{near, far}] = node.links[{far, near}] = emulator::Link::no_peer_access;
  }
  EXPECT_EQ(domain_size_on(node), 2);
}

TEST_F(OneMachine, ALinkThatDoesNotWorkIsLeftToNccl) {
  using enum emulator::Link;
  constexpr WorldOptions without_nccl{.heap_bytes = 1U << 20U, .transport = Transport::memory};
  const auto lose_stores = [] { domain_size_on({.links = {{{1, 0}, drops_stores}}}); };
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
  ::unsetenv("NCCL_P2P_DISABLE");
  EXPECT_TRUE(refuses(lose_stores, "set NCCL_P2P_DISABLE=1", ErrorKind::unsupported));
  ::setenv("NCCL_P2P_DISABLE", "1", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  for (const auto& [link, words] : {std::pair{no_peer_access, "rank 1 has no peer access to rank 0"},
                                    {fails_to_map, "rank 1 could not map the memory of rank 0 (CUDA could not get"},
                                    {drops_stores, "rank 0 did not receive a store from rank 1"}}) {
    const Node node{.links = {{{1, 0}, link}}};
    EXPECT_EQ(domain_size_on(node), 1) << words;
    EXPECT_TRUE(refuses([&] { domain_size_on(node, without_nccl); }, words, ErrorKind::unsupported));
  }
  Node node = machines_of(1, 2);
  node.gpus[1].can_export_memory = false;
  EXPECT_EQ(domain_size_on(node), 1);
}

TEST_F(OneMachine, ALinkWithoutAtomicsCarriesEverythingElse) {
  const ScopedNode node({.links = {{{0, 1}, emulator::Link::pcie}}});
  EXPECT_TRUE(computes_in_world(sum_on(all_gpus(), Strategy::two_shot), 2));
  EXPECT_TRUE(usage().nccl_bytes.empty());
  EXPECT_TRUE(refuses([] { static_cast<void>(computes_in_world(sum_on(all_gpus(), Strategy::atomic))); },
                      "the link between these GPUs has no atomics", ErrorKind::unsupported));
}

/// Rank 1 drops an old world's memory and a weight, while rank 0's kernel is waiting for it.
void drop_memory_between_calls(const std::vector<Device>& devices) {
  std::vector<std::optional<Symmetric>> old(2);
  run_ranks(devices, [&](World& world) { old[world.rank()] = world.allocate(DType::f32, {8}); }, small_heap);
  std::optional<PackedWeight> weight(std::in_place, random_weight({.n = 8, .k = 128}, {}), devices[0]);
  std::latch is_waiting(1);
  const auto body = [&](World& world) {
    if (world.rank() == 1) {
      is_waiting.wait();
      old.clear();
      weight.reset();
    }
    barrier(world);
    if (world.rank() == 0) is_waiting.count_down();
  };
  run_ranks(devices, body, {.heap_bytes = 4096, .timeout = 1s});
}

TEST_F(OneMachine, DroppingMemoryDoesNotWaitForAnotherThreadsKernel) {
  EXPECT_NO_THROW(drop_memory_between_calls({gpu, Device::cuda(1)}));
  EXPECT_NO_THROW(drop_memory_between_calls({gpu, gpu}));
}

TEST_F(OneMachine, DroppedMemoryIsFreedAtTheNextSafeMoment) {
  std::atomic<const void*> heap = nullptr;
  const auto short_lived = [&](World& world) { heap = world.allocate(DType::f32, {8}).view().data; };
  const auto long_lived = [&](World& world) {
    if (world.rank() != 0) return;
    run_ranks({gpu, gpu}, short_lived, small_heap);
    const void* const first = heap;
    EXPECT_TRUE(detail::driver::is_memory_of(0, first));
    run_ranks({gpu, gpu}, short_lived, small_heap);
    EXPECT_FALSE(detail::driver::is_memory_of(0, first));
  };
  run_ranks({gpu, gpu}, long_lived, small_heap);
  EXPECT_FALSE(detail::driver::is_memory_of(0, heap));
}

TEST_F(OneMachine, AViewOfAPeersMemoryIsAnOperand) {
  const ScopedNode node(machines_of(1, 2));
  const Array stranger(Device::cuda(1), DType::f32, {4});
  const auto body = [&](World& world) {
    const Symmetric memory = world.allocate(DType::f32, {4});
    const std::array<float, 4> own{1, 2, 3, 10.0F * world.rank()};
    detail::copy_and_wait(world.device(), memory.view().data, own.data(), sizeof own, world.stream());
    const Symmetric sum = world.allocate(DType::f32, {4});
    all_reduce(world, memory.on_rank(1), sum.view());
    std::array<float, 4> result{};
    detail::copy_and_wait(world.device(), result.data(), sum.view().data, sizeof result, world.stream());
    EXPECT_EQ(result, (std::array<float, 4>{2, 4, 6, 20}));
    if (world.rank() != 0) return;
    const ConstTensor unmapped(stranger.view().data, DType::f32, gpu, {4});
    EXPECT_TRUE(refuses([&] { all_reduce(world, unmapped, sum.view()); }, "does not point to memory of cuda:0"));
  };
  run_ranks(all_gpus(), body, small_heap);
}

TEST_F(OneMachine, GpusOfOneModelGiveTheSameBitsHoweverTheirSmsAreGrouped) {
  Node node{.gpus = std::vector<emulator::Gpu>(6)};
  node.gpus[5].gpcs = {10, 6};
  const ScopedNode scope(node);
  for (const auto& [m, n] : {std::pair{8, 256}, {16, 512}, {64, 384}}) {
    const GemmSpec spec{.m = m, .n = n, .k = 4096, .out_dtype = DType::f32};
    const auto bits_on = [&](Device device) {
      const Trial dense(spec, device);
      dense.ranks[0].run(nullptr);
      const W4Trial quantized(spec, WeightSpec{}, device);
      quantized.placed.run({});
      return bytes_of(dense.ranks[0].d) + bytes_of(quantized.placed.y);
    };
    EXPECT_TRUE(bits_on(Device::cuda(4)) == bits_on(Device::cuda(5))) << m << " x " << n;
  }
}

}  // namespace
}  // namespace tileweft::test
