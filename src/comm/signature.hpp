#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

// Hashes that are the same in every process.

namespace tileweft::detail::comm {

/// Mixes `fact` into `hash`. Every bit of the result depends on every bit of both.
constexpr std::uint64_t with_fact(std::uint64_t hash, std::uint64_t fact) {
  hash ^= fact;
  for (int round = 0; round < 2; ++round) hash = (hash ^ hash >> 32U) * 0x9E3779B97F4A7C15U;
  return hash ^ hash >> 32U;
}

constexpr std::uint64_t signature_of(std::uint64_t hash, std::initializer_list<std::int64_t> facts) {
  for (const std::int64_t fact : facts) hash = with_fact(with_fact(hash, 1), fact);
  return hash;
}

constexpr std::uint64_t signature_of(std::string_view text) {
  std::uint64_t hash = text.size();
  for (const char letter : text) hash = signature_of(hash, {letter});
  return hash;
}

}  // namespace tileweft::detail::comm
