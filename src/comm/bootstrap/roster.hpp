#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "runtime/driver/sharing.hpp"
#include "tileweft/world.hpp"

// Decides whether a set of ranks can form a world. Every rank checks the same *roster*, the list of all ranks'
// `Member`s, so all reach the same verdict.

namespace tileweft::detail::comm {

/// What a rank tells the others about itself.
struct Member {
  int rank;
  Device device;  ///< Its index is valid only in the member's own process.
  driver::GpuName gpu;
  int processors;       ///< SMs (CPU: threads) of the whole device.
  int hardware_queues;  ///< Streams that its process runs on a GPU without one waiting behind another.
  std::size_t heap_bytes;
  double timeout_seconds;
  int sm_limit;
  Link link;
  std::optional<Transport> transport;
  std::uint64_t machine;
  std::uint64_t process;
  std::uint64_t token;  ///< Random. Rank 0's value makes the `Token` of the world's own sockets.
};

/// Describes this rank. Throws if `device` or `options` is invalid.
Member introduce(int rank, Device device, const WorldOptions& options);

/// The deadline that `options` and the environment ask for.
double timeout_seconds(const WorldOptions& options);

/// How many of `members` are on the device of `member`, itself included.
int ranks_beside(std::span<const Member> members, const Member& member, bool in_its_process = false);

/// Throws if the members cannot form a world. Returns the SMs or threads that each may use, which is the same for all.
int check_roster(std::span<const Member> members);

/// What this process knows of the links between GPUs.
struct Topology {
  std::function<std::optional<int>(const driver::GpuName&)> find;  ///< Its index in this process, if it is visible.
  std::function<bool(int gpu, int peer)> can_access_peer;
  std::function<bool(int gpu, int peer)> has_peer_atomics;
};

Topology this_machine();

/// What a rank knows about its access to the other ranks' memory.
struct Reach {
  std::optional<int> stranger;  ///< The first rank whose memory this rank is known not to reach.
  bool has_atomics;             ///< Whether its links to all ranks are known to have atomics.
};

Reach find_reach(const Member& own, std::span<const Member> members, const Topology& topology);

/// Throws if the transport that the members ask for, or need, cannot serve them. `reaches` has every rank's.
Transport choose_transport(std::span<const Member> members, std::span<const Reach> reaches);

}  // namespace tileweft::detail::comm
