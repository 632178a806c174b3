#pragma once

#include <array>
#include <optional>

#include "runtime/driver/descriptor.hpp"
#include "runtime/driver/driver.hpp"

// The part of the driver that only worlds need.

namespace tileweft::detail::driver {

/// A GPU's UUID, which is the same in every process, whichever GPUs the process can see.
using GpuName = std::array<std::uint8_t, 16>;

GpuName gpu_name(int gpu);

struct PeerLink {
  bool has_access;
  bool has_atomics;
};
/// The link from `gpu` to another GPU, or nothing if this process cannot see that one.
std::optional<PeerLink> link_to(int gpu, const GpuName& peer);

/// Where the code that drives a device runs.
struct Host {
  std::uint64_t machine;
  std::uint64_t process;
};
/// `here`, unless the driver is an emulator whose GPUs pose as those of other processes and machines.
Host host_of(int gpu, const Host& here);

void synchronize_gpu(int gpu);

/// GPU memory that lives for as long as any process has it mapped, or holds such a descriptor.
Descriptor create_shareable(int gpu, std::size_t bytes);
/// Maps shareable memory for kernels on `gpu`, wherever it lies. Unmapping waits for every kernel on that GPU.
Memory map_shareable(int gpu, const Descriptor& memory, std::size_t bytes);
/// Lets kernels reach host memory, at the same address, for as long as the result lives.
Memory pin(int gpu, const Memory& host, std::size_t bytes);

}  // namespace tileweft::detail::driver
