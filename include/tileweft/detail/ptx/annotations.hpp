#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// These emit no instruction, and only inform the emulator.

namespace tileweft::detail::ptx {

/// Declares that this kernel, launched with PDL, is meant to run beside the previous kernel, and orders its accesses by
/// signals. The previous kernel must have waited for its own predecessor before letting this one start.
TILEWEFT_DEVICE void run_beside_earlier_kernel() {}

/// Declares that outputs are being given up as NaN, by accesses that may race. The ranks of a failed world no longer
/// wait for each other, and sequences with invalid boundaries may claim the same rows.
TILEWEFT_DEVICE void expect_races() {}

}  // namespace tileweft::detail::ptx
