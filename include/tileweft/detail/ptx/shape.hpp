#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// For users' kernels, whose grids and blocks may have any shape, and need not be whole warps.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE int block_threads() { return static_cast<int>(blockDim.x * blockDim.y * blockDim.z); }

TILEWEFT_DEVICE int flat_thread_index() {
  return static_cast<int>(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z));
}

TILEWEFT_DEVICE std::int64_t grid_blocks() { return std::int64_t{gridDim.x} * gridDim.y * gridDim.z; }

TILEWEFT_DEVICE std::int64_t flat_block_index() {
  return blockIdx.x + gridDim.x * (blockIdx.y + std::int64_t{gridDim.y} * blockIdx.z);
}

/// As `sync_block`. Returns whether every thread passes true.
TILEWEFT_DEVICE bool all_in_block(bool value) { return __syncthreads_and(static_cast<int>(value)) != 0; }

}  // namespace tileweft::detail::ptx
