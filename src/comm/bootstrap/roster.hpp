#pragma once

#include <cstddef>
#include <cstdint>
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
  driver::Host host;
  std::uint64_t token;  ///< Random. Rank 0's value makes the `Token` of the world's own sockets.
};

/// Describes this rank. Throws if `device` or `options` is invalid.
Member introduce(int rank, Device device, const WorldOptions& options);

/// The deadline that `options` and the environment ask for.
double timeout_seconds(const WorldOptions& options);

/// Whether two ranks are threads of one process.
bool share_process(const Member& first, const Member& second);

/// How many of `members` are on the device of `member`, itself included.
int ranks_beside(std::span<const Member> members, const Member& member, bool in_its_process = false);

/// Throws if the members cannot form a world. Returns the SMs or threads that each may use, which is the same for all.
int check_roster(std::span<const Member> members);

}  // namespace tileweft::detail::comm
