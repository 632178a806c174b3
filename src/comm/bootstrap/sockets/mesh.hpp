#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/bootstrap/sockets/claim.hpp"
#include "comm/bootstrap/token.hpp"
#include "runtime/driver/descriptor.hpp"
#include "tileweft/world.hpp"

namespace tileweft::detail::comm {

/// A Unix socket between every two ranks on one machine. The sockets' names are abstract, so that nothing is left
/// behind however a process ends. Each end checks that the other belongs to the same user, and knows the token.
class Mesh {
 public:
  /// Waits for the other ranks that have this token, and gives up if `claim` is contested meanwhile. Every wait throws
  /// after the timeout, naming who is missing.
  Mesh(const Token& token, int rank, int size, double timeout_seconds, Claim* claim = nullptr);

  struct Message {
    std::vector<std::byte> bytes;
    std::vector<Descriptor> descriptors;
  };

  /// Returns every rank's message, including this rank's. A message may have a few KiB, and a few descriptors.
  std::vector<Message> all_gather(std::span<const std::byte> bytes, std::span<const Descriptor> descriptors = {});

  /// Waits a moment. Returns the ranks whose end has closed since the last call.
  std::vector<int> poll_departures(std::chrono::milliseconds moment);
  /// Closes this rank's ends, even if a forked process shares them.
  void hang_up() const;

 private:
  using Clock = std::chrono::steady_clock;

  enum Kind : char;

  /// A socket whose other end has yet to show that it knows the token.
  struct Stranger {
    Descriptor socket;
    std::optional<std::uint64_t> expected;  ///< The challenge sent to a caller, or the welcome due from a callee.
  };

  static void challenge_callers(const Descriptor& listener, std::vector<Stranger>& callers);
  /// Advances the handshake with a lower rank by one step.
  void call(const Token& token, int peer, Stranger& callee);
  /// Returns false if the caller has not sent its greeting yet.
  bool answer(const Token& token, Stranger& caller);
  /// Whether a rank that has disconnected sent a `farewell`, so that it may try again. Throws if it sent a `refusal`.
  [[nodiscard]] bool is_excused(const Descriptor& socket) const;
  [[nodiscard]] Clock::time_point deadline() const;
  [[noreturn]] void give_up_on(const std::vector<int>& ranks) const;
  /// Tells the others why, so that they do not blame this rank.
  [[noreturn]] void give_up(Kind kind, const std::string& reason) const;

  int rank_;
  std::chrono::duration<double> timeout_;
  std::vector<Descriptor> sockets_;  ///< By rank.
};

/// The result refers to `mesh`, which must outlive it and must not move.
AllGatherBytes all_gather_over(Mesh& mesh);

}  // namespace tileweft::detail::comm
