#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Declares that this kernel, launched with PDL, is meant to run beside the previous kernel, and orders its accesses by
/// signals. The previous kernel must have waited for its own predecessor before letting this one start. It emits no
/// instruction, and only informs the emulator.
TILEWEFT_DEVICE void run_beside_earlier_kernel() {}

}  // namespace tileweft::detail::ptx
