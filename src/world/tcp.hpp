#pragma once

#include <chrono>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/descriptor.hpp"

// Sockets between machines. An address is HOST:PORT, with an IPv6 host in brackets or not.

namespace tileweft::detail::tcp {

/// On every interface, unless the host is a loopback address. Port 0 takes any that is free.
Descriptor listen(const std::string& address);
int port_of(const Descriptor& listener);
/// Not open if nobody is calling.
Descriptor accept(const Descriptor& listener);
/// Not open if nobody answers within `moment`.
Descriptor connect(const std::string& address, std::chrono::milliseconds moment);

/// This machine's address on the interface that `wanted` picks, as NCCL_SOCKET_IFNAME does: a list of prefixes, which
/// "^" makes those to avoid and "=" whole names. If it is empty, any interface comes before a container's or loopback.
std::string own_host(std::string_view wanted);

/// A socket with a buffer each way, so that no call blocks.
class Connection {
 public:
  explicit Connection(Descriptor socket = Descriptor()) : socket_(std::move(socket)) {}

  [[nodiscard]] const Descriptor& socket() const { return socket_; }
  [[nodiscard]] bool is_open() const { return socket_.is_open(); }
  [[nodiscard]] bool has_unsent() const { return is_open() && !unsent_.empty(); }

  void send(std::span<const std::byte> bytes);
  /// Moves what it can, each way. It closes if the other end has, or has long stopped reading.
  void pump();
  /// Tells the other end that nothing more will come.
  void end_sending() const;
  void close() { socket_ = Descriptor(); }

  /// What has come. The caller removes what it uses.
  std::vector<std::byte> received;

 private:
  Descriptor socket_;
  std::vector<std::byte> unsent_;
};

/// Waits up to `moment` for any of them to have something to pump.
void wait_for_any(std::span<const Connection> connections, std::chrono::milliseconds moment);

}  // namespace tileweft::detail::tcp
