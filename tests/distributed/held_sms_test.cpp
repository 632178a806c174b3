// Another library's kernel holds some SMs, and does not end until our calls have. NCCL's do so under DDP and FSDP, when
// their peers' kernels are queued behind ours.

#include <atomic>
#include <thread>

#include "runtime/device.hpp"
#include "tests/distributed/hold_sms.hpp"
#include "tests/support/decode_trial.hpp"
#include "tests/support/devices.hpp"
#include "tileweft/collectives.hpp"
#include "tools/harness/timing.hpp"

namespace tileweft::test {
namespace {

using namespace std::chrono_literals;
using HeldSms = OnGpu;

/// Runs `calls` on each rank, while `held` SMs of GPU 0 are held.
void run_beside_holder(const std::vector<Device>& devices, int held, WorldOptions options,
                       const std::function<void(World&)>& calls) {
  const detail::Memory pinned = detail::driver::allocate_pinned(0, sizeof(std::uint64_t) * (held + 1));
  auto* const words = reinterpret_cast<std::uint64_t*>(pinned.get());
  std::fill_n(words, held + 1, 0);
  const std::shared_ptr stream = detail::driver::create_stream(0);
  const detail::Queue queue{.device = Device::cuda(), .stream = stream.get()};
  const auto body = [&](World& world) {
    if (world.rank() == 0) {
      queue.launch("hold_sms_" + std::string(name_of(queue.tier())), {held, 2}, HoldParams{words + 1, words});
      // The emulator starts it first, and only once the host waits.
      const auto has_started = [](std::uint64_t& word) { return std::atomic_ref(word) != 0; };
      while (!gpu_is_emulated() && !std::all_of(words + 1, words + 1 + held, has_started)) std::this_thread::yield();
    }
    const std::shared_ptr<void> releasing(words, [](std::uint64_t* released) { std::atomic_ref(*released).store(1); });
    meet_hosts(world);
    calls(world);
    world.synchronize();
    meet_hosts(world);
  };
  options.timeout = gpu_is_emulated() ? 3s : 10s;
  run_ranks(devices, body, options);
}

int usually_held() { return gpu_is_emulated() ? 6 : 16; }

void run_every_strategy(const std::vector<Device>& devices, int held, Link link) {
  const GemmSpec spec =
      gpu_is_emulated() ? GemmSpec{.m = 1300, .n = 24, .k = 16} : GemmSpec{.m = 4100, .n = 2100, .k = 128};
  for (const Sharding& sharding : every_strategy(static_cast<int>(devices.size()))) {
    if (sharding.strategy == Strategy::unfused || (sharding.strategy == Strategy::atomic && link == Link::host))
      continue;
    const Trial trial(spec, devices, {}, sharding);
    run_beside_holder(devices, held, {.heap_bytes = sharding.heap_bytes(spec), .link = link}, [&](World& world) {
      for (int call = 0; call < 2; ++call) trial.run(world);
    });
    ASSERT_TRUE(trial.is_right());
  }
}

TEST_F(HeldSms, EveryGemmFinishes) {
  for (const int ranks : gpu_is_emulated() ? std::vector{2} : std::vector{1, 2, 4, 8})
    run_every_strategy(std::vector(ranks, gpu), usually_held(), Link::direct);
}

TEST_F(HeldSms, EveryGemmFinishesOverTheHostLink) {
  if (!gpu_is_emulated()) return run_every_strategy({gpu, gpu}, usually_held(), Link::host);
  run_every_strategy({gpu, Device::cuda(1)}, detail::processor_count(gpu) - 2, Link::host);
}

TEST_F(HeldSms, DecodeFinishes) {
  const AttentionSpec spec = decode_spec(std::vector(gpu_is_emulated() ? 6 : 64, 500), 2, 16, 2);
  const DecodeTrial trial(spec, gpu, {.shares = even_shares(spec.keys, 2)});
  run_beside_holder({gpu, gpu}, usually_held(), {.heap_bytes = decode_heap_bytes(spec, 2)}, [&](World& world) {
    for (int call = 0; call < 2; ++call) trial.run(world);
  });
  EXPECT_TRUE(trial.is_right());
}

TEST_F(HeldSms, AllReduceFinishes) {
  for (const std::int64_t count : {30'000, gpu_is_emulated() ? 100'000 : 4'000'000}) {
    const Array term = random_array(DType::f32, {count}, Values::integers, 1);
    const std::array sums{Array::copy_of(term.view(), gpu, DType::f32), Array::copy_of(term.view(), gpu, DType::f32)};
    run_beside_holder({gpu, gpu}, usually_held(), {.heap_bytes = 16U << 20U}, [&](World& world) {
      all_reduce(world, sums.at(world.rank()).view(), sums.at(world.rank()).view());
    });
    std::vector<float> expected = values_of(term);
    for (float& value : expected) value *= 2;
    EXPECT_TRUE(values_of(sums[0]) == expected && values_of(sums[1]) == expected);
  }
}

}  // namespace
}  // namespace tileweft::test
