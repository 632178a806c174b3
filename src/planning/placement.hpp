#pragma once

#include "kernels/scheduler/schedule.hpp"
#include "runtime/device.hpp"

// Where an idle GPU places the two-block clusters (pairs) of a launch. Only speed depends on this.

namespace tileweft::detail {

/// What a plan must gain by starting on an idle GPU, since it then cannot overlap the end of another of our kernels.
inline constexpr double lost_overlap_microseconds = 0.15;

/// Whether the GPU is a model whose GPCs we know: an H100 SXM or an H200.
bool has_known_gpcs(const GpuModel& gpu);

/// For such a GPU, gives consecutive numbers to the pairs that land in one GPC, four at a time.
ClusterPermutation permute_by_gpc(int pairs);

}  // namespace tileweft::detail
