#pragma once

#include <optional>

#include "comm/bootstrap/meeting.hpp"
#include "comm/bootstrap/sockets/claim.hpp"

namespace tileweft::detail::comm {

/// A Unix socket between every two ranks on one machine. The sockets' names are abstract, so that nothing is left
/// behind however a process ends. Each end checks that the other belongs to the same user, and knows the token.
class Mesh final : public LocalChannel {
 public:
  /// Waits for the other ranks that have this token, and gives up if `claim` is contested meanwhile.
  Mesh(const Token& token, int rank, int size, double timeout_seconds, Claim* claim = nullptr);

  std::vector<Message> all_gather(std::span<const std::byte> bytes, std::span<const Descriptor> files = {}) override;
  std::vector<int> poll_departures(std::chrono::milliseconds moment) override;
  void hang_up() const override;

 private:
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
  [[noreturn]] void give_up_on(const std::vector<int>& ranks) const;
  /// Tells the others why, so that they do not blame this rank.
  [[noreturn]] void give_up(Kind kind, const std::string& reason) const;

  int rank_;
  std::chrono::duration<double> timeout_;
  std::vector<Descriptor> sockets_;  ///< By rank.
};

}  // namespace tileweft::detail::comm
