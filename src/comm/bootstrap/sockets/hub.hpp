#pragma once

#include <deque>

#include "comm/bootstrap/meeting.hpp"
#include "comm/bootstrap/sockets/claim.hpp"
#include "comm/bootstrap/sockets/tcp.hpp"

namespace tileweft::detail::comm {

/// Each rank has one TCP connection, to rank 0, which forwards the messages.
class Hub final : public BroadcastChannel {
 public:
  struct Place {
    std::string address;
    Token token;
    int rank;
    int size;
  };

  /// Rank 0 waits at `listener` for the others. All give up if a `claim` is contested meanwhile.
  Hub(const Place& place, const tcp::Listener& listener, double timeout_seconds, Claim* claim = nullptr);
  /// Waits a moment for posted messages to be delivered.
  ~Hub() override;

  void post(std::span<const std::byte> bytes) override;
  std::vector<Message> receive(std::chrono::milliseconds moment) override;
  /// An `AllGatherBytes`, for a hub that carries nothing else.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all);

  /// The numeric address at which the other ranks reach this one. It is loopback only if all of them use loopback.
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
  /// Connects to rank 0, and keeps the connection only if the other end proves that it knows the token.
  void call_root(std::chrono::time_point<Clock, std::chrono::duration<double>> end, Claim* claim);
  void check(Claim* claim);
  /// Whether a message has come. Throws if it is a rank's reason for giving up.
  bool hears_from(tcp::Connection& connection);
  void pass_on(const Message& message);
  /// Tells the others why, so that they do not blame this rank.
  [[noreturn]] void give_up(const std::string& reason);
  [[noreturn]] void give_up_on(const std::vector<int>& ranks);
  /// A suffix for the error message of a join that timed out.
  [[nodiscard]] std::string_view hint() const;

  Place place_;
  std::chrono::duration<double> timeout_;
  std::vector<tcp::Connection> connections_;                  ///< By rank. Other ranks than 0 have only the first.
  std::vector<char> has_left_;                                ///< By connection: whether its closing has been reported.
  std::vector<std::deque<std::vector<std::byte>>> gathered_;  ///< By rank: messages that `all_gather` has yet to use.
  bool has_met_stranger_ = false;
};

}  // namespace tileweft::detail::comm
