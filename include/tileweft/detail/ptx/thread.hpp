#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Thread indices, warp collectives and barriers. Grids and blocks are one-dimensional. All 32 lanes of a warp must
// reach a warp-wide call together.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TILEWEFT_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TILEWEFT_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
TILEWEFT_DEVICE int lane_index() { return thread_index() % warp_size; }

TILEWEFT_DEVICE int cluster_index() {
  int index = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

/// This block's number within its cluster.
TILEWEFT_DEVICE int block_in_cluster() {
  int number = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(number));
  return number;
}

/// Warp-wide: the value that `lane` passes.
TILEWEFT_DEVICE int broadcast(int value, int lane) { return __shfl_sync(~0U, value, lane); }

/// Warp-wide: the value that the lane whose number differs in the bits of `mask` passes.
template <class Word>
TILEWEFT_DEVICE Word exchange(Word value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

/// Warp-wide: how many lanes pass true.
TILEWEFT_DEVICE int count_lanes(bool value) { return __popc(__ballot_sync(~0U, static_cast<int>(value))); }

/// Warp-wide: the sum of what the lanes pass.
#if TILEWEFT_ARCHITECTURE >= 80
TILEWEFT_DEVICE int sum_lanes(int value) { return __reduce_add_sync(~0U, value); }
#endif

/// Warp-wide: whether every lane passes true.
TILEWEFT_DEVICE bool all_lanes(bool value) { return __all_sync(~0U, static_cast<int>(value)) != 0; }

/// Warp-wide: true in one lane, always the same.
TILEWEFT_DEVICE bool elect_one() {
#if TILEWEFT_ARCHITECTURE >= 90
  std::uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
#else
  __syncwarp();
  return lane_index() == 0;
#endif
}

TILEWEFT_DEVICE void sync_warp() { __syncwarp(); }
TILEWEFT_DEVICE void sync_block() { __syncthreads(); }
/// Waits until `threads` threads, in whole warps, have reached the barrier with this number, from 1 to 15.
TILEWEFT_DEVICE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Counts this warp towards such a barrier, without waiting.
TILEWEFT_DEVICE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

TILEWEFT_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

/// `sync_cluster` in two halves, with room for other work between. They order only accesses to shared memory, so they
/// need not wait for global memory.
TILEWEFT_DEVICE void arrive_in_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
TILEWEFT_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Warpgroup-wide: gives registers back to the block, leaving `Count` a thread.
template <int Count>
TILEWEFT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Warpgroup-wide: waits until the block can spare `Count` registers a thread.
template <int Count>
TILEWEFT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// For users' kernels, whose grids and blocks may have any shape, and need not be whole warps.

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
