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

/// The numeric addresses at which a host is called. Debian and others resolve a machine's own name to loopback, though
/// other machines know it by a real address. Such a name also stands for the `own_hosts` that `interfaces` picks.
std::vector<std::string> hosts_named(const std::string& host, std::string_view interfaces);

/// On those of `hosts_named` that this machine has, and nowhere else. Port 0 takes any that is free.
Listener listen(const std::string& address, std::string_view interfaces = "");
int port_of(const Listener& listener);
/// The numeric address of this end.
std::string host_of(const Descriptor& socket);
bool is_loopback(std::string_view numeric_host);
/// Not open if nobody is calling.
Descriptor accept(const Listener& listener);
/// Not open if nobody answers within `moment`.
Descriptor connect(const std::string& address, std::chrono::milliseconds moment);

/// This machine's addresses, IPv4 first, on the interfaces that `wanted` picks, as NCCL_SOCKET_IFNAME does: a list of
/// prefixes, which "^" makes those to avoid and "=" whole names. If it is empty, containers' interfaces and loopback
/// count only if there is no other. Throws if there is none.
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
  /// Reads the start of what has come. Nothing if too little has.
  template <class Value>
  [[nodiscard]] std::optional<Value> peek() const {
    Value value{};
    if (received.size() < sizeof value) return std::nullopt;
    std::memcpy(&value, received.data(), sizeof value);
    return value;
  }
  /// The same, and removes it.
  template <class Value>
  std::optional<Value> take() {
    const std::optional value = peek<Value>();
    if (value) received.erase(received.begin(), received.begin() + sizeof(Value));
    return value;
  }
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

}  // namespace tileweft::detail::comm::tcp
