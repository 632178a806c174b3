#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Says that this dependent is meant to run beside the kernel ahead of it, and orders its accesses by signals. That
/// kernel must have waited for its own earlier one before it let this start. There is no instruction.
TILEWEFT_DEVICE void run_beside_earlier_kernel() {}

}  // namespace tileweft::detail::ptx
