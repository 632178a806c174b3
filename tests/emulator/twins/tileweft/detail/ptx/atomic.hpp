#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

// Only stores let other threads run, so no signal can slip in between a poll and its `pause`. The host shares some
// words.

inline std::uint64_t load_relaxed(const std::uint64_t& word, Site site = Site::current()) {
  emulator::at(site);
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
}

inline std::uint64_t load_acquire(const std::uint64_t& word, Site site = Site::current()) {
  ++emulator::at(site).warp.acquires;
  return load_relaxed(word, site);
}

inline void store_relaxed(std::uint64_t& word, std::uint64_t value, Site site = Site::current()) {
  emulator::at(site);
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
  emulator::pollers().wake();
  emulator::yield();
}

inline void store_release(std::uint64_t& word, std::uint64_t value, Site site = Site::current()) {
  store_relaxed(word, value, site);
}

inline int increment_global(int& counter, Site site = Site::current()) {
  emulator::at(site);
  emulator::yield();
  return counter++;
}

inline void add_to_counter(int& counter, int amount, Site site = Site::current()) {
  emulator::at(site);
  emulator::yield();
  counter += amount;
  emulator::pollers().wake();
}

inline int read_counter(const int& counter, Site site = Site::current()) {
  emulator::at(site);
  return counter;
}

inline int increment_relaxed(int& counter, Site site = Site::current()) { return increment_global(counter, site); }

}  // namespace tileweft::detail::ptx
