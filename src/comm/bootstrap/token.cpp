#include "comm/bootstrap/token.hpp"

#include <bit>
#include <random>
#include <vector>

namespace tileweft::detail::comm {

std::uint64_t random_number() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

std::uint64_t sip_hash(const std::array<std::uint64_t, 2>& key, std::span<const std::byte> bytes) {
  std::array<std::uint64_t, 4> state{key[0] ^ 0x736F6D6570736575U, key[1] ^ 0x646F72616E646F6DU,
                                     key[0] ^ 0x6C7967656E657261U, key[1] ^ 0x7465646279746573U};
  const auto mix = [](std::uint64_t& sum, std::uint64_t& term, int bits) {
    sum += term;
    term = std::rotl(term, bits) ^ sum;
  };
  const auto run_rounds = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      mix(state[0], state[1], 13);
      mix(state[2], state[3], 16);
      state[0] = std::rotl(state[0], 32);
      mix(state[0], state[3], 21);
      mix(state[2], state[1], 17);
      state[2] = std::rotl(state[2], 32);
    }
  };
  // Words are little-endian. The last holds what is left over, and the length in its top byte.
  for (std::size_t first = 0; first <= bytes.size(); first += 8) {
    std::uint64_t word = first + 8 > bytes.size() ? std::uint64_t{bytes.size()} << 56U : 0;
    for (std::size_t i = 0; i < 8 && first + i < bytes.size(); ++i)
      word |= std::to_integer<std::uint64_t>(bytes[first + i]) << 8 * i;
    state[3] ^= word;
    run_rounds(2);
    state[0] ^= word;
  }
  state[2] ^= 0xFFU;
  run_rounds(4);
  return state[0] ^ state[1] ^ state[2] ^ state[3];
}

Token::Token(std::string_view name)
    : key_{sip_hash({0, 0}, std::as_bytes(std::span(name))), sip_hash({0, 1}, std::as_bytes(std::span(name)))} {}

Greeting Token::greet(std::uint64_t challenge, int rank, int size) const {
  Greeting greeting{random_number(), rank, size, 0};
  greeting.proof = proof(greeting, challenge);
  return greeting;
}

bool Token::admits(const Greeting& greeting, std::uint64_t challenge) const {
  return greeting.proof == proof(greeting, challenge);
}

std::uint64_t Token::welcome(const Greeting& greeting) const {
  return digest(Use::welcome, {greeting.challenge, greeting.proof});
}

std::uint64_t Token::digest(Use use, std::initializer_list<std::uint64_t> facts) const {
  std::vector<std::uint64_t> words(facts);
  words.push_back(static_cast<std::uint64_t>(use));
  return sip_hash(key_, std::as_bytes(std::span(words)));
}

std::uint64_t Token::proof(const Greeting& greeting, std::uint64_t challenge) const {
  return digest(Use::greeting, {challenge, greeting.challenge, static_cast<std::uint64_t>(greeting.rank),
                                static_cast<std::uint64_t>(greeting.size)});
}

}  // namespace tileweft::detail::comm
