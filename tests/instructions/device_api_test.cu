// Kernels on the device API, as a user would write them.

#include "tests/instructions/probe.hpp"
#include "tests/support/errors.hpp"
#include "tileweft/device.hpp"
#include "tileweft/world.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;
using DeviceApi = OnGpu;
using Longs = std::vector<std::int64_t>;

struct UserKernel {
  struct Params {
    DeviceHandle world;
    std::int64_t* memory;
    int launch;
  };
  struct Shared {};
  static constexpr int threads = 64;
  static constexpr int blocks_per_sm = 1;
};

struct Job {
  int ranks;
  int words;
  int blocks = 1;
  int launches = 1;
  WorldOptions options = {.heap_bytes = 1U << 20U};
};

/// Returns what each rank's symmetric memory holds at the end.
template <class Definition>
std::vector<Longs> run_job(const Job& job) {
  const Kernel kernel = describe<Definition>("probe");
  driver::load_kernel(0, kernel);
  std::vector<std::optional<Symmetric>> memories(job.ranks);
  const auto body = [&](World& world) {
    const Symmetric& memory = memories[world.rank()].emplace(world.allocate_bytes(sizeof(std::int64_t) * job.words));
    for (int launch = 0; launch < job.launches; ++launch) {
      const UserKernel::Params params{world.device_handle(), memory.data<std::int64_t>(), launch};
      driver::launch(0, kernel, {job.blocks}, &params, world.stream());
    }
  };
  run_ranks(std::vector(job.ranks, Device::cuda()), body, job.options);
  std::vector<Longs> results(job.ranks, Longs(job.words));
  for (int rank = 0; const std::optional<Symmetric>& memory : memories) {
    if (memory)
      driver::copy_and_wait(0, results[rank++].data(), memory->view().data, sizeof(std::int64_t) * job.words, nullptr);
  }
  return results;
}

/// Every thread of both ranks changes the words of rank 1.
template <class T>
struct Atomics : UserKernel {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    using namespace device;
    const DeviceHandle& world = params.world;
    const auto word = [&](int index) { return reinterpret_cast<T*>(params.memory + index); };
    const auto own = static_cast<T>(world.rank) * threads + ptx::thread_index();
    atomic_add(world, word(1), atomic_add<Order::relaxed>(world, word(0), 1, 1), 1);
    atomic_sub<Order::release>(world, word(2), own, 1);
    atomic_min<Order::acquire>(world, word(3), own - 5, 1);
    atomic_max(world, word(4), own - 5, 1);
    atomic_or(world, word(5), own, 1);
    atomic_xor(world, word(6), own + 1, 1);
    atomic_add(world, word(8), atomic_exchange(world, word(7), 3, 1), 1);
    if (atomic_compare_and_swap(world, word(9), 0, 7, 1) == 0) {
      atomic_add<Order::acq_rel, Scope::gpu>(world, word(10), 0x3F, 1);
      atomic_and<Order::acq_rel, Scope::block>(world, word(10), 0x55, 1);
    }
  }
};

template <class T>
void expect_atomics_right() {
  const auto stored = [](std::int64_t value) {
    return static_cast<std::int64_t>(static_cast<std::make_unsigned_t<T>>(value));
  };
  const Longs expected{128,
                       8128,
                       stored(-8128),
                       std::is_signed_v<T> ? stored(-5) : 0,
                       std::is_signed_v<T> ? 122 : stored(-1),
                       127,
                       128,
                       3,
                       381,
                       7,
                       0x15};
  EXPECT_EQ(run_job<Atomics<T>>({2, 11}), (std::vector{Longs(11), expected}));
}

TEST_F(DeviceApi, AtomicsOnIntegers) {
  expect_atomics_right<std::int32_t>();
  expect_atomics_right<std::uint32_t>();
  expect_atomics_right<std::int64_t>();
  expect_atomics_right<std::uint64_t>();
}

enum class Messenger : std::uint8_t { release_and_acquire, default_order, word };

/// Rank 0 hands rank 1 a word of its own memory, and says so.
template <Messenger By>
struct HandOver : UserKernel {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    using namespace device;
    const DeviceHandle& world = params.world;
    auto* const flag = reinterpret_cast<std::uint64_t*>(params.memory);
    constexpr bool is_default = By == Messenger::default_order;
    if (ptx::thread_index() != 0) return;
    if (world.rank == 0) {
      params.memory[1] = 42;
      if (By == Messenger::word) return signal(world, flag, 1, 1);
      atomic_add<is_default ? Order::acq_rel : Order::release>(world, flag, 1, 1);
      return;
    }
    const auto has_come = [&] {
      return atomic_or<is_default ? Order::acq_rel : Order::acquire>(world, flag, 0, 1) == 1;
    };
    if (By == Messenger::word ? wait(world, flag, 1, 0) : wait_until(world, 0, has_come))
      params.memory[1] = load(world, params.memory + 1, 0);
  }
};

TEST_F(DeviceApi, AtomicsReleaseAndAcquire) {
  EXPECT_EQ(run_job<HandOver<Messenger::release_and_acquire>>({2, 2})[1], (Longs{1, 42}));
  EXPECT_EQ(run_job<HandOver<Messenger::default_order>>({2, 2})[1], (Longs{1, 42}));
}

TEST_F(DeviceApi, ASignalOnAWordCarriesData) {
  EXPECT_EQ(run_job<HandOver<Messenger::word>>({2, 2})[1], (Longs{1, 42}));
}

struct Subtract : UserKernel {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    device::atomic_sub(params.world, reinterpret_cast<device::F16*>(params.memory) + 1, {0x3C00}, 0);
    device::atomic_sub(params.world, reinterpret_cast<device::BF16*>(params.memory + 1), {0x3F80}, 0);
    device::atomic_sub(params.world, reinterpret_cast<float*>(params.memory + 2), 1, 0);
  }
};

TEST_F(DeviceApi, AtomicsOnFloatsAreRefusedOverALinkWithoutThem) {
  EXPECT_EQ(run_job<Subtract>({2, 3})[0], (Longs{0xD8000000, 0xC300, 0xC3000000}));
  EXPECT_TRUE(refuses([] { run_job<Subtract>({2, 3, 1, 1, {.heap_bytes = 4096, .link = Link::host}}); },
                      "used an atomic on rank 0, but this world's links have none", ErrorKind::world_failed));
}

/// Bytes go from rank 0 to 1, 2 and back, at offsets that change with the launch. Word 0 counts the wrong ones.
struct Relay : UserKernel {
  static constexpr int bytes = 9001;
  static constexpr std::ptrdiff_t room = 10'240;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const DeviceHandle& world = params.world;
    const auto place = [&](int number) {
      return reinterpret_cast<std::uint8_t*>(params.memory + 2) + number * room +
             (3 + number * params.launch * params.launch) % 16;
    };
    const auto value = [&](int i) { return static_cast<std::uint8_t>(i % 251 + params.launch); };
    if (world.rank == 0) {
      for (int i = ptx::thread_index(); i < bytes; i += threads) place(0)[i] = value(i);
      if (ptx::thread_index() == 0) place(3)[-1] = place(3)[bytes] = 0;
      ptx::sync_block();
      device::block::put(world, place(1), place(0), bytes, 1);
      ptx::sync_block();
      device::block::copy(world, place(2), 2, place(1), 1, bytes - 5);
      if (ptx::thread_index() == 0) device::copy(world, place(2) + bytes - 5, 2, place(1) + bytes - 5, 1, 5);
      ptx::sync_block();
      device::block::get(world, place(3), place(2), bytes, 2);
      ptx::sync_block();
      for (int i = ptx::thread_index() - 1; i <= bytes; i += threads) {
        if (place(3)[i] != (i < 0 || i == bytes ? 0 : value(i))) device::atomic_add(world, params.memory, 1, 0);
      }
      if (ptx::thread_index() == 0) {
        const std::int64_t count = device::load(world, params.memory + 1, 2) + 1;
        device::put(world, params.memory + 1, &count, 1, 2);
      }
    }
  }
};

TEST_F(DeviceApi, CopiesAtAnyAlignment) {
  const std::vector<Longs> results = run_job<Relay>({3, 6000, 1, 5});
  EXPECT_EQ(results[0][0], 0);
  EXPECT_EQ(results[2][1], 5);
}

/// Each block adds up what a block of the next rank wrote before a barrier: its twin, or with `Grid` another.
template <bool Grid>
struct Barriers : UserKernel {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const DeviceHandle& world = params.world;
    const auto barrier = [&] { return Grid ? device::grid::barrier(world) : device::block::barrier(world); };
    const int block = ptx::block_index();
    for (int round = 1; round <= 3; ++round) {
      if (ptx::thread_index() == 33) params.memory[block] = 3 * params.launch + round;
      if (!barrier()) return;
      if (ptx::thread_index() == 1)
        params.memory[2 + block] +=
            device::load(world, params.memory + (Grid ? 1 - block : block), (world.rank + 1) % world.size);
      if (!barrier()) return;
    }
  }
};

TEST_F(DeviceApi, BarriersCanBeUsedAgainAndAgain) {
  const std::vector expected(3, Longs{15, 15, 120, 120});
  EXPECT_EQ(run_job<Barriers<false>>({3, 4, 2, 5}), expected);
  EXPECT_EQ(run_job<Barriers<true>>({3, 4, 2, 5}), expected);
}

/// Rank 2 takes no part.
template <int Way>
struct WaitInVain : UserKernel {
  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const DeviceHandle& world = params.world;
    if (world.rank == 2 || (Way > 0 && ptx::thread_index() > 0)) return;
    if (Way == 0) device::block::barrier(world);
    if (Way == 1) device::wait(world, reinterpret_cast<Signal*>(params.memory), 2);
    if (Way == 2) {
      auto* words = reinterpret_cast<std::uint64_t*>(params.memory);
      device::signal(world, words, 5, 1 - world.rank);
      if (device::wait(world, words, 4, 1 - world.rank)) device::wait(world, words + 1, 1, 2);
    }
    if (Way == 3) {
      while (!device::has_failed(world))
        device::wait_until(
            world, 2, [&] { return device::atomic_compare_and_swap(world, params.memory, 1, 0, world.rank) == 1; });
    }
  }
};

TEST_F(DeviceApi, EveryWaitEndsAtTheDeadlineAndNamesTheRank) {
  const Job job{3, 9, 1, 2, {4096, 500ms}};
  EXPECT_TRUE(refuses([&] { run_job<WaitInVain<0>>(job); }, "waited 0.5 s for rank 2", ErrorKind::world_failed));
  EXPECT_TRUE(refuses([&] { run_job<WaitInVain<1>>(job); }, "waited 0.5 s for rank 2", ErrorKind::world_failed));
  EXPECT_TRUE(refuses([&] { run_job<WaitInVain<2>>(job); }, "waited 0.5 s for rank 2", ErrorKind::world_failed));
  EXPECT_TRUE(refuses([&] { run_job<WaitInVain<3>>(job); }, "waited 0.5 s for rank 2", ErrorKind::world_failed));
}

}  // namespace
}  // namespace tileweft::test
