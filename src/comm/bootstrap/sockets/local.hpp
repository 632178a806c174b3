#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/driver/descriptor.hpp"

// Unix sockets that keep the bounds of messages and can carry descriptors. No call blocks.

namespace tileweft::detail::comm::sockets {

/// Of a rank of one of this user's jobs. Every user can read it.
std::string name_of(std::uint64_t job_label, int rank);

/// Not open if the name is taken.
Descriptor listen(const std::string& name);
/// Not open if nobody is calling. Another user's call is dropped.
Descriptor accept(const Descriptor& listener);
/// Not open if nobody listens. Throws if another user does.
Descriptor connect(const std::string& name);
/// The process that made the other end.
pid_t process_at(const Descriptor& socket);

struct Received {
  char kind = 0;  ///< 0 if the other end has closed.
  std::vector<std::byte> bytes;
  std::vector<Descriptor> descriptors;

  /// Nothing unless the message is of that kind, and holds just one.
  template <class Value>
  [[nodiscard]] std::optional<Value> value(char of_kind) const {
    Value value{};
    if (kind != of_kind || bytes.size() != sizeof value) return std::nullopt;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }
};

/// If the other end has closed, that shows when receiving.
void send(const Descriptor& socket, char kind, std::span<const std::byte> bytes,
          std::span<const Descriptor> descriptors = {});
template <class Value>
void send_value(const Descriptor& socket, char kind, const Value& value) {
  send(socket, kind, std::as_bytes(std::span(&value, 1)));
}
/// Nothing if no message has come yet.
std::optional<Received> receive(const Descriptor& socket);

/// Waits up to `moment` for any of the open ones to have one of poll's `events`, or to close. Returns their places.
std::vector<int> poll(std::span<const Descriptor> sockets, short events, std::chrono::milliseconds moment);

}  // namespace tileweft::detail::comm::sockets
