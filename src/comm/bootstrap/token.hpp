#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

// The handshake by which ranks prove that they belong to the same job, without sending the job's secret:
//
//     listener  ---- challenge ---->  caller      a random number
//               <--- Greeting ------              the caller's proof for that challenge, and a challenge of its own
//               ---- welcome ------>              the listener's proof for that greeting
//
// Neither side sends anything else until it has checked the other's proof.

namespace tileweft::detail::comm {

std::uint64_t random_number();

/// SipHash-2-4, the keyed hash of Aumasson and Bernstein.
std::uint64_t sip_hash(const std::array<std::uint64_t, 2>& key, std::span<const std::byte> bytes);

struct Greeting {
  std::uint64_t challenge;
  int rank;
  int size;
  std::uint64_t proof;
};

/// The secret that the ranks of one job share. It is only as hard to guess as the name from which it is derived.
class Token {
 public:
  explicit Token(std::string_view name);

  /// A public identifier of the job, as for the name of a socket.
  [[nodiscard]] std::uint64_t label() const { return digest(Use::label, {}); }

  [[nodiscard]] Greeting greet(std::uint64_t challenge, int rank, int size) const;
  [[nodiscard]] bool admits(const Greeting& greeting, std::uint64_t challenge) const;
  [[nodiscard]] std::uint64_t welcome(const Greeting& greeting) const;

 private:
  /// Hashed into each digest, so that a digest made for one purpose is not valid for another.
  enum class Use : std::uint8_t { label, greeting, welcome };

  [[nodiscard]] std::uint64_t digest(Use use, std::initializer_list<std::uint64_t> facts) const;
  [[nodiscard]] std::uint64_t proof(const Greeting& greeting, std::uint64_t challenge) const;

  std::array<std::uint64_t, 2> key_;
};

}  // namespace tileweft::detail::comm
