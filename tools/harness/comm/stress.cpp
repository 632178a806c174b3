#include "tools/harness/comm/stress.hpp"

#include <array>
#include <chrono>
#include <thread>

#include "comm/collectives/run_collective.hpp"
#include "tools/harness/comm/payload.hpp"
#include "tools/harness/comm/shared_verdict.hpp"
#include "tools/harness/gemm/placed_gemm.hpp"
#include "tools/harness/gemm/verify_ranks.hpp"
#include "tools/harness/timing.hpp"

namespace tileweft::harness {
namespace {

using detail::Operation;

constexpr std::array dtypes{DType::f16, DType::bf16, DType::f32};

/// The same on every rank.
CollectiveCall any_call(const StressSpec& spec, int number, int ranks, DType dtype) {
  constexpr std::array operations{Operation::all_reduce,     Operation::all_reduce, Operation::all_reduce,
                                  Operation::all_gather,     Operation::all_gather, Operation::reduce_scatter,
                                  Operation::reduce_scatter, Operation::broadcast,  Operation::barrier};
  auto roll = [seed = random_bits(spec.seed, number), rolls = 0](std::int64_t bound) mutable {
    return static_cast<std::int64_t>(random_bits(seed, rolls++) % bound);
  };

  const int most_log2 = roll(50) == 0 ? spec.largest_log2 : spec.largest_log2 * 3 / 4;
  const std::int64_t elements = 1 + roll(std::int64_t{1} << roll(most_log2 + 1));
  const std::int64_t unit = roll(4) == 0 ? 1 : 8;
  CollectiveCall call{operations.at(roll(operations.size()))};
  call.rows = 1 + roll(std::min<std::int64_t>(elements, 40));
  call.columns = elements / call.rows / unit * unit;
  call.first = roll(std::int64_t{1} << spec.largest_log2) / unit * unit;
  call.dim = roll(2) == 0 ? -1 : -2;
  call.root = static_cast<int>(roll(ranks));
  const bool is_small = call.elements() * size_of(dtype) <= detail::comm::most_one_shot_bytes(ranks);
  if (is_small && roll(3) == 0) call.algorithm = AllReduceAlgorithm::two_shot;
  return call;
}

}  // namespace

Verdict stress_collectives(World& world, const StressSpec& spec) {
  struct Pending {
    CollectiveCall call;
    const Payload* payload;
    std::size_t at;
  };
  const std::int64_t largest = std::int64_t{1} << spec.largest_log2;
  std::vector<Payload> payloads;
  payloads.reserve(dtypes.size());
  for (const DType dtype : dtypes) payloads.emplace_back(world, dtype, 2 * largest, spec.seed);
  const Array results(world.device(), DType::f32, {4 * largest});
  std::vector<std::byte> on_host(results.bytes());
  meet_hosts(world);

  Verdict verdict;
  for (int number = 0; number < spec.calls;) {
    results.poison(world.stream());
    std::vector<Pending> pending;
    for (std::size_t used = 0; number < spec.calls && used + 4 * largest <= results.bytes(); ++number) {
      const std::size_t type = random_bits(~spec.seed, number) % dtypes.size();
      const CollectiveCall call = any_call(spec, number, world.size(), dtypes.at(type));
      if (const std::uint64_t luck = random_bits(spec.seed + 1 + world.rank(), number); spec.delays && luck % 64 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(luck / 64 % 400));
      payloads[type].enqueue(call, static_cast<std::byte*>(results.view().data) + used);
      pending.push_back({call, &payloads[type], used});
      used += detail::round_up(call.elements() * size_of(dtypes.at(type)), 32);
    }
    world.synchronize();
    detail::copy_and_wait(world.device(), on_host.data(), results.view().data, on_host.size(), world.stream());
    for (const auto& [call, payload, at] : pending) verdict.add(payload->verify(call, &on_host[at]));
  }
  return share_verdict(world, verdict);
}

Verdict stress_schedules(World& world, int most_size, std::uint64_t seed) {
  struct Trial {
    Sharding sharding;
    GemmData data;
    PlacedGemm placed;
  };
  std::vector<Trial> trials;
  for (const Sharding& sharding : every_strategy(world.size(), true)) {
    if (sharding.strategy == Strategy::atomic && !detail::comm::WorldState::of(world).has_atomics) continue;
    const std::uint64_t own_seed = random_bits(seed, trials.size());
    const auto size = [&](int which) {
      return 1 + static_cast<std::int64_t>(random_bits(own_seed, which) % most_size);
    };
    const GemmData data(
        {.m = size(0), .n = size(1), .k = size(2), .beta = 1, .values = Values::integers, .seed = own_seed});
    trials.push_back({sharding, data, PlacedGemm(data, world.device(), {}, sharding, world.rank())});
  }
  meet_hosts(world);
  for (const Trial& trial : trials) trial.placed.run(&world);
  world.synchronize();

  Verdict verdict;
  for (int turn = 0; const auto& [sharding, data, placed] : trials)
    verdict.add(verify_in_world(world, data, sharding, placed, {.eps = 0.0}, turn++ % world.size()));
  return share_verdict(world, verdict);
}

}  // namespace tileweft::harness
