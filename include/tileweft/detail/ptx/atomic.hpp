#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Loads and stores are at system scope, because their words are shared with other GPUs and the host. The counters are
// at GPU scope.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE std::uint64_t load_acquire(const std::uint64_t& word) {
  std::uint64_t value = 0;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

TILEWEFT_DEVICE std::uint64_t load_relaxed(const std::uint64_t& word) {
  std::uint64_t value = 0;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

TILEWEFT_DEVICE void store_release(std::uint64_t& word, std::uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

TILEWEFT_DEVICE void store_relaxed(std::uint64_t& word, std::uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

/// Adds one to a counter in this GPU's memory, with acquire and release. Returns the old value.
TILEWEFT_DEVICE int increment_global(int& counter) {
  int old = 0;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(&counter) : "memory");
  return old;
}

/// Adds to such a counter, with release.
TILEWEFT_DEVICE void add_to_counter(int& counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&counter), "r"(amount) : "memory");
}

/// Reads such a counter, with acquire.
TILEWEFT_DEVICE int read_counter(const int& counter) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(&counter) : "memory");
  return value;
}

/// As `increment_global`, but relaxed.
TILEWEFT_DEVICE int increment_relaxed(int& counter) {
  int old = 0;
  asm volatile("atom.relaxed.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(&counter) : "memory");
  return old;
}

}  // namespace tileweft::detail::ptx
