#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/driver/descriptor.hpp"

// Unix sockets that preserve message boundaries and can carry file descriptors. No call blocks, except `poll`.

namespace tileweft::detail::comm::sockets {

/// The socket name for a rank of one of this user's jobs. Every user can read it.
std::string name_of(std::uint64_t job_label, int rank);

/// The result is not open if the name is taken.
Descriptor listen(const std::string& name);
/// The result is not open if no connection is pending. Another user's connection is dropped.
Descriptor accept(const Descriptor& listener);
/// The result is not open if nobody listens. Throws if another user listens.
Descriptor connect(const std::string& name);
/// The process that made the other end.
pid_t process_at(const Descriptor& socket);

struct Received {
  char kind = 0;  ///< 0 if the other end has closed.
  std::vector<std::byte> bytes;
  std::vector<Descriptor> descriptors;

  /// The message as a `Value`, or nothing if it has another kind or size.
  template <class Value>
  [[nodiscard]] std::optional<Value> value(char of_kind) const {
    Value value{};
    if (kind != of_kind || bytes.size() != sizeof value) return std::nullopt;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }
};

/// A closed peer is not an error here: `receive` reports it.
void send(const Descriptor& socket, char kind, std::span<const std::byte> bytes,
          std::span<const Descriptor> descriptors = {});
template <class Value>
void send_value(const Descriptor& socket, char kind, const Value& value) {
  send(socket, kind, std::as_bytes(std::span(&value, 1)));
}
/// Nothing if no message has come yet.
std::optional<Received> receive(const Descriptor& socket);

/// Waits up to `moment` for any open socket to have one of poll's `events`, or to close. Returns those sockets'
/// indices.
std::vector<int> poll(std::span<const Descriptor> sockets, short events, std::chrono::milliseconds moment);

}  // namespace tileweft::detail::comm::sockets
