#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "tileweft/world.hpp"
#include "world/tcp.hpp"

namespace tileweft::detail {

/// Carries small messages from each rank to all the others, on any machines. Each has one connection, to rank 0, which
/// passes them on. So nothing passes unless rank 0 is in one of these calls.
class Hub {
 public:
  struct Place {
    std::string address;
    std::uint64_t token;  ///< Keeps other jobs' ranks out. It is no secret.
    int rank;
    int size;
  };

  /// Rank 0 waits at `listener` for the others. Every wait throws after the timeout, naming who is missing.
  Hub(const Place& place, const Descriptor& listener, double timeout_seconds);
  static Hub at(const Launcher& launcher, double timeout_seconds);
  Hub(Hub&&) = default;
  Hub& operator=(Hub&&) = delete;
  /// Gives what was posted a moment to arrive.
  ~Hub();

  struct Message {
    int from;
    std::vector<std::byte> bytes;  ///< None if that rank has left.
  };

  /// At least a byte, and at most a few KiB.
  void post(std::span<const std::byte> bytes);
  /// Waits up to `moment` for messages. Each rank's come in order.
  std::vector<Message> receive(std::chrono::milliseconds moment);

  /// An `AllGatherBytes`, for a hub that carries nothing else.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all);

 private:
  using Clock = std::chrono::steady_clock;

  void await_others(const Descriptor& listener);
  /// Returns false if the caller has yet to say who it is.
  bool admit(tcp::Connection& caller);
  void call_root();
  void pass_on(const Message& message);
  [[nodiscard]] Clock::time_point deadline() const;
  /// Tells the others why, so that they do not blame this rank.
  [[noreturn]] void give_up(const std::string& reason);
  [[noreturn]] void give_up_on(const std::vector<int>& ranks);

  Place place_;
  std::chrono::duration<double> timeout_;
  std::vector<tcp::Connection> connections_;                  ///< By rank. Others than rank 0 have just the first.
  std::vector<char> has_left_;                                ///< Whether that has been told, for each of those.
  std::vector<std::deque<std::vector<std::byte>>> gathered_;  ///< By rank, and not yet used.
};

}  // namespace tileweft::detail
