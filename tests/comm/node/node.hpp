#pragma once

#include <algorithm>
#include <vector>

#include "tests/emulator/driver/node.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"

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

}  // namespace tileweft::test
