#pragma once

#include "kernels/mainloop/params.hpp"
#include "runtime/device.hpp"

// What the first wave of a GEMM reads first. Only speed depends on these functions.

namespace tileweft::detail {

/// The first wave's cluster tiles lie in a corner of the result. This gives the rows and columns of them that it spans.
ClusterTile first_wave_extent(const TileOrder& order, const StreamK& stream_k, int clusters);

/// Where along K the first wave's blocks start, if a tile has `steps` steps.
PrefetchParams::Parts first_wave_parts(const StreamK& stream_k, int steps, int splits);

/// Up to `rows` first rows of an operand, or none if it is not read in place along its rows.
PrefetchParams::Rows rows_to_prefetch(const Matrix& operand, std::int64_t rows);

PrefetchParams plan_prefetch(const Matrix& a, const Matrix& b, const Schedule& schedule, const GpuModel& gpu);

}  // namespace tileweft::detail
