#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/state.hpp"

// How the host of one rank waits for another.

namespace tileweft::detail::comm {

/// The host's counterpart of `Waiter`.
struct HostWaiter {
  const WorldState& world;
  Operation operation = Operation::host_meeting;
  std::uint64_t call = 0;

  [[nodiscard]] bool has_failed() const;
  void fail(Failure::Cause cause, int culprit) const;
  /// Returns false if the world fails first.
  bool until(int peer, const std::function<bool()>& has_come) const;  // NOLINT(modernize-use-nodiscard)
};

/// A *meeting* is an all-gather of a few bytes between the hosts, through the mailboxes in their `HostWords`. It is
/// independent of any stream. With nothing to gather, it is a barrier. Throws if the world fails.
void meet_on_host(const WorldState& world, std::span<const std::byte> mine = {}, std::span<std::byte> all = {},
                  Operation operation = Operation::host_meeting);

/// Returns every rank's value, in rank order.
template <class Value>
std::vector<Value> gather_on_host(const WorldState& world, const Value& mine,
                                  Operation operation = Operation::host_meeting) {
  std::vector<Value> all(world.size);
  meet_on_host(world, std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)), operation);
  return all;
}

}  // namespace tileweft::detail::comm
