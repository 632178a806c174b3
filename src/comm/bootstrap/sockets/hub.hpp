#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "comm/bootstrap/sockets/claim.hpp"
#include "comm/bootstrap/sockets/tcp.hpp"
#include "comm/bootstrap/token.hpp"

namespace tileweft::detail::comm {

/// Carries small messages from each rank to all the others, on any machines. Each has one connection, to rank 0, which
/// passes them on. So nothing passes unless rank 0 is in one of these calls.
class Hub {
 public:
  struct Place {
    std::string address;
    Token token;
    int rank;
    int size;
  };

  /// Rank 0 waits at `listener` for the others. All give up if a `claim` is contested meanwhile. Every wait throws
  /// after the timeout, naming who is missing.
  Hub(const Place& place, const tcp::Listener& listener, double timeout_seconds, Claim* claim = nullptr);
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

  /// The numeric address at which the other ranks reach this one: loopback only if all of them do so.
  [[nodiscard]] std::string own_host() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Caller {
    tcp::Connection connection;
    std::uint64_t challenge;
  };

  void await_others(const tcp::Listener& listener, Claim* claim);
  /// Returns false if the caller has yet to say who it is.
  bool admit(Caller& caller);
  void await_root(Claim* claim);
  /// Leaves the connection to rank 0 open only if that has shown that it knows the token.
  void call_root(Clock::time_point end, Claim* claim);
  void check(Claim* claim);
  /// Whether a message has come. Throws if it is a rank's reason for giving up.
  bool hears_from(tcp::Connection& connection);
  void pass_on(const Message& message);
  [[nodiscard]] Clock::time_point deadline() const;
  /// Tells the others why, so that they do not blame this rank.
  [[noreturn]] void give_up(const std::string& reason);
  [[noreturn]] void give_up_on(const std::vector<int>& ranks);
  /// For the end of the error of a wait to join.
  [[nodiscard]] std::string_view hint() const;

  Place place_;
  std::chrono::duration<double> timeout_;
  std::vector<tcp::Connection> connections_;                  ///< By rank. Others than rank 0 have just the first.
  std::vector<char> has_left_;                                ///< Whether that has been told, for each of those.
  std::vector<std::deque<std::vector<std::byte>>> gathered_;  ///< By rank, and not yet used.
  bool has_met_stranger_ = false;
};

}  // namespace tileweft::detail::comm
