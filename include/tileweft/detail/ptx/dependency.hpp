#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Programmatic dependent launch (PDL): a kernel may start before the previous kernel in its stream has ended. We use it
// only on Hopper.

namespace tileweft::detail::ptx {

/// Waits until the previous kernel has ended and its writes are visible. Until then, a thread may only prefetch, or
/// read constants.
TILEWEFT_DEVICE void wait_for_earlier_kernel() {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Tells the emulator that this thread's loads and bulk copies before its wait are of constants. It emits nothing.
TILEWEFT_DEVICE void expect_only_constants() {}

/// Starts bringing a cache line into L2, where no later write can leave it stale.
TILEWEFT_DEVICE void prefetch_line(const std::byte* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

/// Makes the 128 bytes of an aligned line undefined, so that L2 need not write them to memory.
TILEWEFT_DEVICE void discard_line(std::byte* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

/// Once one thread of every block has called this, the next kernel may start under PDL. Some thread must also call
/// `wait_for_earlier_kernel`, before or after.
TILEWEFT_DEVICE void let_next_kernel_start() {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tileweft::detail::ptx
