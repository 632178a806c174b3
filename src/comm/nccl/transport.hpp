#pragma once

#include <array>
#include <memory>
#include <span>

#include "comm/nccl/network.hpp"
#include "runtime/device.hpp"
#include "runtime/driver/nccl.hpp"

namespace tileweft::detail::comm {

/// Connects ranks that cannot reach each other's memory: NCCL between the GPUs, and a `Network` between the hosts.
class NcclTransport {
 public:
  /// What rank 0 tells the others.
  struct Invitation {
    driver::NcclId id;
    std::array<char, 80> address;
    std::uint64_t token;
  };

  /// For rank 0, which must then keep `listener` open until it has joined. It listens only at the numeric `host`.
  static Invitation invite(tcp::Listener& listener, std::uint64_t token, const std::string& host);

  /// Waits for the other ranks. `world` need only have its own segment.
  NcclTransport(const Invitation& invitation, const tcp::Listener& listener, const WorldHandle& world, int gpu,
                double timeout_seconds);

  [[nodiscard]] HostWords& words_of(int rank) { return network_->words_of(rank); }

  /// Enqueues a whole call. Kernels after it see the world fail if the ranks disagreed, or the bytes did not come.
  void exchange(const Queue& queue, const Call& call, std::span<const driver::Transfer> transfers);

 private:
  std::unique_ptr<driver::Communicator> communicator_;
  std::unique_ptr<Network> network_;  ///< Destroyed first, since it uses the communicator.
};

}  // namespace tileweft::detail::comm
