#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "comm/bootstrap/environment.hpp"
#include "runtime/driver/descriptor.hpp"

// All that a world needs in order to find other processes and talk to their hosts. The folder sockets/ implements it.
// Only ranks with the same `secret` are admitted, and every wait throws after the timeout, naming who is missing.

namespace tileweft::detail::comm {

// The rendezvous: how ranks without an all-gather callback find each other, and keep other jobs' ranks out.
std::unique_ptr<WorldState> meet_by_name(std::string_view name, int rank, int size, Device device,
                                         const WorldOptions& options);
/// Throws if nothing distinguishes the job from others.
std::unique_ptr<WorldState> meet_as_launched(const Placement& placement, Device device, const WorldOptions& options);
std::string describe_second_claim(int rank);

/// Links the ranks of one machine. It can carry file descriptors, and shows when a rank has exited.
struct LocalChannel {
  struct Message {
    std::vector<std::byte> bytes;
    std::vector<Descriptor> descriptors;
  };

  virtual ~LocalChannel() = default;
  /// Returns every rank's message, including this rank's. A message may have a few KiB, and a few descriptors.
  virtual std::vector<Message> all_gather(std::span<const std::byte> bytes, std::span<const Descriptor> files) = 0;
  /// Waits a moment. Returns the ranks whose end has closed since the last call.
  virtual std::vector<int> poll_departures(std::chrono::milliseconds moment) = 0;
  /// Closes this rank's ends, even if a forked process shares them.
  virtual void hang_up() const = 0;
};

std::unique_ptr<LocalChannel> open_local_channel(std::uint64_t secret, int rank, int size, double timeout_seconds);
/// The result refers to `channel`, which must outlive it.
AllGatherBytes all_gather_over(LocalChannel& channel);

/// Broadcasts small messages between ranks on any machines. They move only while rank 0 is in one of these methods.
struct BroadcastChannel {
  struct Message {
    int from;
    std::vector<std::byte> bytes;  ///< Empty if the sender has left.
  };

  virtual ~BroadcastChannel() = default;
  /// Sends a message to all other ranks. It must have at least a byte, and at most a few KiB.
  virtual void post(std::span<const std::byte> bytes) = 0;
  /// Waits up to `moment` for messages. The messages of each rank arrive in order.
  virtual std::vector<Message> receive(std::chrono::milliseconds moment) = 0;
};

/// Where rank 0 waits for the others to open a `BroadcastChannel`.
struct Endpoint {
  std::string address;
  std::vector<Descriptor> handles;  ///< They keep it open. Only rank 0 has any.
};

/// For rank 0. `host` is a numeric address, or empty for the first that NCCL_SOCKET_IFNAME allows.
Endpoint open_endpoint(std::string host);
std::unique_ptr<BroadcastChannel> open_broadcast_channel(const Endpoint& root, std::uint64_t secret, int rank, int size,
                                                         double timeout_seconds);

}  // namespace tileweft::detail::comm
