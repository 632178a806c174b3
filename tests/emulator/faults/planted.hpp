#pragma once

#include <cstdlib>
#include <string_view>

#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/modify.hpp"

// Included before each kernel that plant-faults.sh has edited.

namespace tileweft::planted {

/// Whether TILEWEFT_FAULT has switched this fault on.
inline bool is(std::string_view fault) {
  static const char* const chosen = std::getenv("TILEWEFT_FAULT");  // NOLINT(concurrency-mt-unsafe): none sets it.
  return chosen != nullptr && chosen == fault;
}

inline void release_to_gpu(std::uint64_t& word, std::uint64_t value) {
  detail::ptx::fence<detail::Scope::gpu>();
  detail::ptx::store_relaxed(word, value);
}

inline std::uint64_t acquire_from_gpu(const std::uint64_t& word) {
  const std::uint64_t value = detail::ptx::load_relaxed(word);
  detail::ptx::fence<detail::Scope::gpu>();
  return value;
}

}  // namespace tileweft::planted
