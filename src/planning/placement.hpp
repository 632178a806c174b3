#pragma once

#include "kernels/scheduler/scheduler.hpp"
#include "runtime/device.hpp"

// Where the GPU puts the pairs of blocks of a launch that finds it empty. Only speed depends on this.

namespace tileweft::detail {

/// Whether its SMs are grouped as those of an H100 SXM or an H200 are.
bool has_known_groups(const GpuModel& gpu);

/// For such a GPU, gives consecutive numbers to the pairs that land in one group of SMs, four at a time.
Deal deal_by_group(int pairs);

}  // namespace tileweft::detail
