#pragma once

#include "runtime/device.hpp"

namespace tileweft::detail {

inline constexpr int counter_count = 2048;

/// Counters on the queue's GPU, which no kernel that runs at the same time uses. They are zero, and a kernel must leave
/// them so. That spares each launch a clear, which would cost microseconds and defeat PDL.
int* counters_of(const Queue& queue);

}  // namespace tileweft::detail
