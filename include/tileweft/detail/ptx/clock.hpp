#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Wall-clock time, from an arbitrary start.
TILEWEFT_DEVICE std::uint64_t nanoseconds() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// Lets other threads run. Every loop that polls memory must call it.
TILEWEFT_DEVICE void pause(std::uint32_t nanoseconds) { asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds)); }

/// A plain delay, as opposed to a pause in a polling loop. The register's name tells the two apart in the PTX.
TILEWEFT_DEVICE void rest(std::uint32_t nanoseconds) {
  asm volatile("{ .reg .u32 rest; mov.u32 rest, %0; nanosleep.u32 rest; }" ::"r"(nanoseconds));
}

}  // namespace tileweft::detail::ptx
