#pragma once

#include <memory>
#include <span>

#include "comm/nccl/network.hpp"
#include "runtime/device.hpp"
#include "runtime/driver/nccl.hpp"

namespace tileweft::detail::comm {

/// Connects ranks that cannot reach each other's memory: NCCL between the GPUs, and a `Network` between the hosts.
class NcclTransport {
 public:
  /// Waits for the other ranks, which pass the same `id`, address and `secret`. `world` need only have its own segment.
  NcclTransport(const driver::NcclId& id, const Endpoint& root, std::uint64_t secret, const WorldHandle& world, int gpu,
                double timeout_seconds);

  [[nodiscard]] HostWords& words_of(int rank) { return network_->words_of(rank); }

  /// Enqueues a whole call. Kernels after it see the world fail if the ranks disagreed, or the bytes did not come.
  void exchange(const Queue& queue, const Call& call, std::span<const driver::Transfer> transfers);

 private:
  std::unique_ptr<driver::Communicator> communicator_;
  std::unique_ptr<Network> network_;  ///< Destroyed first, since it uses the communicator.
};

}  // namespace tileweft::detail::comm
