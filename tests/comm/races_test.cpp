// Ranks as threads on the CPU, for ThreadSanitizer, which fails the program if it sees a race.

#include <gtest/gtest.h>

#include "tileweft/collectives.hpp"
#include "tools/harness/comm/remote.hpp"
#include "tools/harness/comm/stress.hpp"

namespace tileweft::harness {
namespace {

TEST(Races, NoneInCollectivesSchedulesOrRemoteAccess) {
  const auto body = [](World& world) {
    EXPECT_TRUE(stress_collectives(world, {.calls = 300, .largest_log2 = 13}).passed());
    EXPECT_TRUE(stress_schedules(world, 60, 0).passed());
    for (int pattern = 0; pattern <= static_cast<int>(RemotePattern::message); ++pattern)
      EXPECT_TRUE(run_remote(world, {static_cast<RemotePattern>(pattern), 8192}).verdict.passed());
  };
  run_ranks(std::vector(3, Device::cpu()), body, {.heap_bytes = stress_heap_bytes});
}

TEST(Races, NoneWhenAWorldFails) {
  const auto body = [](World& world) {
    std::vector<float> values(1000);
    const Tensor tensor(values.data(), DType::f32, Device::cpu(), {1000});
    for (int call = 0; world.rank() != 1 || call < 5; ++call) all_reduce(world, tensor, tensor);
    world.abandon();
  };
  EXPECT_THROW(run_ranks(std::vector(3, Device::cpu()), body, {.heap_bytes = 1U << 20U}), Error);
}

}  // namespace
}  // namespace tileweft::harness
