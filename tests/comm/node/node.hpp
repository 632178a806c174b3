#pragma once

#include <algorithm>
#include <vector>

#include "tests/emulator/driver/node.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"
#include "tools/harness/comm/stress.hpp"

// The tests in this folder need hardware that only the emulator has.

namespace tileweft::test {

using emulator::Node;
using emulator::ScopedNode;
using emulator::usage;

/// Each GPU has a process of its own.
inline Node machines_of(int machines, int gpus_each) {
  Node node{.gpus = {}};
  for (int gpu = 0; gpu < machines * gpus_each; ++gpu)
    node.gpus.push_back({.machine = gpu / gpus_each, .process = gpu});
  return node;
}

inline std::vector<Device> all_gpus() {
  std::vector<Device> devices(emulator::node().gpus.size());
  for (int gpu = 0; Device& device : devices) device = Device::cuda(gpu++);
  return devices;
}

inline bool has_run(std::string_view kernel) {
  return std::ranges::any_of(usage().kernels, [&](const std::string& name) { return name.starts_with(kernel); });
}

/// Every collective and strategy, with no pause between calls.
inline void stress_back_to_back(World& world) {
  const Verdict collectives = stress_collectives(world, {.calls = 60, .largest_log2 = 12, .delays = false});
  EXPECT_TRUE(collectives.passed()) << collectives.text();
  const Verdict schedules = stress_schedules(world, 40, 1);
  EXPECT_TRUE(schedules.passed()) << schedules.text();
}

}  // namespace tileweft::test
