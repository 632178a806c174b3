#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/nccl/network.hpp"
#include "runtime/device.hpp"
#include "runtime/driver/nccl.hpp"

namespace tileweft::detail::comm {

struct WorldState;

/// Connects domains, whose ranks cannot reach each other's memory: NCCL between the GPUs, and a `Network` between the
/// hosts.
class NcclTransport {
 public:
  /// Waits for the other ranks, which pass the same `id`, address and `secret`. The world's domain must be connected.
  NcclTransport(const driver::NcclId& id, const Endpoint& root, std::uint64_t secret, const WorldState& world);

  [[nodiscard]] HostWords& words_of(int rank) { return network_->words_of(rank); }

  /// Enqueues transfers with ranks of other domains. Kernels after them see the world fail if any such rank has failed
  /// or makes another call, or if the bytes did not come.
  void exchange(const Queue& queue, const Call& call, std::span<const driver::Transfer> transfers);

 private:
  int ranks_;
  driver::Memory words_;  ///< Each rank's `CallHeader`, and then the count of exchanges.
  std::vector<driver::Transfer> swap_;
  std::shared_ptr<driver::Communicator> communicator_;
  std::unique_ptr<Network> network_;  ///< Destroyed first, since it uses the communicator.
};

}  // namespace tileweft::detail::comm
