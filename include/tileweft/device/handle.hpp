#pragma once

#include <cstdint>

#include "tileweft/detail/segment.hpp"

// The types of the device API that host code also uses.

namespace tileweft {

class DeviceHandle;

namespace detail {
TILEWEFT_HOST_DEVICE constexpr const WorldHandle& internals(const DeviceHandle& handle);
}

/// All that a kernel needs to reach the other ranks. Get it from `World::device_handle()`, and pass it by value. It is
/// valid for as long as the world lives.
class DeviceHandle : private detail::WorldHandle {
 public:
  constexpr explicit DeviceHandle(const detail::WorldHandle& world) : WorldHandle(world) {}

  /// Whether the links between all ranks have native atomics. If not, any atomic fails the world.
  using WorldHandle::has_atomics;
  using WorldHandle::rank;
  using WorldHandle::size;

 private:
  friend TILEWEFT_HOST_DEVICE constexpr const detail::WorldHandle& detail::internals(const DeviceHandle& handle);
};

TILEWEFT_HOST_DEVICE constexpr const detail::WorldHandle& detail::internals(const DeviceHandle& handle) {
  return handle;
}

/// Counts the signals that pass between this rank and one peer. A *channel* is an array of one `Signal` for each rank,
/// in symmetric memory. It starts as the zeros that `World::allocate` gives, and never needs resetting.
struct Signal {
  std::uint64_t arrived;
  std::uint64_t sent;
  std::uint64_t taken;
};

}  // namespace tileweft
