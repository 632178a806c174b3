#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// `cp.async`: a thread's own asynchronous copies to shared memory. They reach any address, and need no tensor map.

namespace tileweft::detail::ptx {

/// Copies 16 bytes. If `exists` is false, it reads nothing and writes zeros.
TILEWEFT_DEVICE void copy_async(Vector& shared, const std::byte* global, bool exists) {
  asm volatile("{ .reg .pred absent; setp.eq.b32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }"
               :
               : "r"(shared_address(&shared)), "l"(global), "r"(static_cast<int>(exists))
               : "memory");
}

/// Copies 16 bytes if it `is_wanted`, and otherwise does nothing. Behind a branch, ptxas would move both addresses into
/// registers that the copy before still holds.
TILEWEFT_DEVICE void copy_async_if(Vector& shared, const std::byte* global, bool is_wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16; }"
               :
               : "r"(shared_address(&shared)), "l"(global), "r"(static_cast<int>(is_wanted))
               : "memory");
}

/// As `copy_async` on Hopper, with an evict-first hint for L2. A stream of such copies leaves the rest of L2 alone,
/// which saves a long call over a microsecond.
///
/// If ptxas 13 splits the shared address into a register and a uniform register, it encodes a hinted copy wrongly, and
/// the GPU traps. So the address comes out of an XOR with `blockIdx.z`, which is always 0 but unknown to ptxas.
TILEWEFT_DEVICE void copy_async_once(Vector& shared, const std::byte* global, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;"
      "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %3; }"
      :
      : "r"(shared_address(&shared) ^ blockIdx.z), "l"(global), "r"(static_cast<int>(exists)), "l"(evict_first)
      : "memory");
}

/// As `copy_async`, for the first `bytes` of a vector, from 0 to 16. The rest is filled with zeros.
TILEWEFT_DEVICE void copy_async_part(Vector& shared, const std::byte* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&shared)), "l"(global), "r"(bytes)
               : "memory");
}

/// Closes a group of this thread's copies, which may be empty.
TILEWEFT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// As `wait_for_copies`, for all but the newest `Pending` groups.
template <int Pending>
TILEWEFT_DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Arrives on `barrier` once this thread's copies so far have landed. It counts as one of the expected arrivals.
TILEWEFT_DEVICE void arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

/// Waits for this thread's copies. They then count as its ordinary writes.
TILEWEFT_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace tileweft::detail::ptx
