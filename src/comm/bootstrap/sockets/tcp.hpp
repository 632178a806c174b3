#pragma once

#include <chrono>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/driver/descriptor.hpp"

// Sockets between machines. An address is HOST:PORT, with an IPv6 host in brackets or not.

namespace tileweft::detail::comm::tcp {

/// A socket for each of the numeric addresses that a host's name stands for.
using Listener = std::vector<Descriptor>;

/// The numeric addresses of a host. Debian and others resolve a machine's own name to loopback, though other machines
/// know it by a real address. Such a name also stands for `own_hosts(interfaces)`.
std::vector<std::string> hosts_named(const std::string& host, std::string_view interfaces);

/// Listens only on the addresses of `hosts_named` that this machine has. Port 0 takes any free port.
Listener listen(const std::string& address, std::string_view interfaces = "");
int port_of(const Listener& listener);
/// The numeric address of this end.
std::string host_of(const Descriptor& socket);
bool is_loopback(std::string_view numeric_host);
/// The result is not open if no connection is pending.
Descriptor accept(const Listener& listener);
/// The result is not open if nobody answers within `moment`.
Descriptor connect(const std::string& address, std::chrono::milliseconds moment);

/// This machine's addresses, IPv4 first, on the interfaces that `wanted` selects. Its syntax is NCCL_SOCKET_IFNAME's: a
/// list of prefixes, where a leading "^" excludes them and "=" makes them whole names. If `wanted` is empty,
/// containers' interfaces and loopback count only if there is no other. Throws if no address is found.
std::vector<std::string> own_hosts(std::string_view wanted);

/// A socket with a buffer each way, so that no call blocks.
class Connection {
 public:
  explicit Connection(Descriptor socket = Descriptor()) : socket_(std::move(socket)) {}

  [[nodiscard]] const Descriptor& socket() const { return socket_; }
  [[nodiscard]] bool is_open() const { return socket_.is_open(); }
  [[nodiscard]] bool has_unsent() const { return is_open() && !unsent_.empty(); }

  void send(std::span<const std::byte> bytes);
  template <class Value>
  void send_value(const Value& value) {
    send(std::as_bytes(std::span(&value, 1)));
  }
  /// Reads a value from the start of `received`. Returns nothing if too few bytes have arrived.
  template <class Value>
  [[nodiscard]] std::optional<Value> peek() const {
    Value value{};
    if (received.size() < sizeof value) return std::nullopt;
    std::memcpy(&value, received.data(), sizeof value);
    return value;
  }
  /// Like `peek`, but also removes the value.
  template <class Value>
  std::optional<Value> take() {
    const std::optional value = peek<Value>();
    if (value) received.erase(received.begin(), received.begin() + sizeof(Value));
    return value;
  }
  /// Sends and receives what it can without blocking. It closes if the peer has closed, or a buffer exceeds 64 MiB.
  void pump();
  /// Tells the other end that nothing more will come.
  void end_sending() const;
  void close() { socket_ = Descriptor(); }

  /// The bytes that have arrived. The caller removes those that it uses.
  std::vector<std::byte> received;

 private:
  Descriptor socket_;
  std::vector<std::byte> unsent_;
};

/// Waits up to `moment` until `pump` has something to do on any of the connections.
void wait_for_any(std::span<const Connection> connections, std::chrono::milliseconds moment);

}  // namespace tileweft::detail::comm::tcp
