#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/state.hpp"

// How the host of one rank waits for another.

namespace tileweft::detail::comm {

/// As `Waiter`, for a host.
struct HostWaiter {
  const WorldState& world;
  Operation operation = Operation::host_meeting;
  std::uint64_t call = 0;

  [[nodiscard]] bool has_failed() const;
  void fail(Failure::Cause cause, int culprit) const;
  /// Returns false if the world fails first.
  bool until(int peer, const std::function<bool()>& has_come) const;  // NOLINT(modernize-use-nodiscard)
};

/// An `AllGatherBytes` between the hosts, for small things. It has nothing to do with any stream. With nothing to
/// gather, it is a barrier. Throws if the world fails.
void meet_on_host(const WorldState& world, std::span<const std::byte> mine = {}, std::span<std::byte> all = {},
                  Operation operation = Operation::host_meeting);

/// Every rank's value.
template <class Value>
std::vector<Value> gather_on_host(const WorldState& world, const Value& mine,
                                  Operation operation = Operation::host_meeting) {
  std::vector<Value> all(world.size);
  meet_on_host(world, std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)), operation);
  return all;
}

}  // namespace tileweft::detail::comm
