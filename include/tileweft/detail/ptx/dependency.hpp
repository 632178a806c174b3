#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// A kernel that is launched as a dependent may start before the one ahead of it in its stream has ended. Only Hopper
// launches any.

namespace tileweft::detail::ptx {

/// Waits for that kernel, and its writes. Until then, a thread may only prefetch, or read constants.
TILEWEFT_DEVICE void wait_for_earlier_kernel() {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Says that until it waits, this thread's ordinary loads are of constants. It costs nothing.
TILEWEFT_DEVICE void expect_only_constants() {}

/// Starts bringing a cache line into L2, where no later write can leave it stale.
TILEWEFT_DEVICE void prefetch_line(const std::byte* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

/// Makes the 128 bytes of an aligned line undefined, so that L2 need not write them to memory.
TILEWEFT_DEVICE void discard_line(std::byte* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

/// Once one thread of every block has said this, a dependent of this kernel may start. Some thread must
/// also wait for the earlier kernel, before or after.
TILEWEFT_DEVICE void let_next_kernel_start() {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tileweft::detail::ptx
