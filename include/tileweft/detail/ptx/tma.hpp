#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// The Tensor Memory Accelerator (TMA) copies a *box* of a tensor between global and shared memory, asynchronously.

namespace tileweft::detail::ptx {

/// Elements outside the tensor load as zero. `barrier` is always credited with the whole box.
TILEWEFT_DEVICE void tma_load(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(shared_address(&barrier))
      : "memory");
}

/// As `tma_load`, with an evict-first hint for L2. Requests with any cache hint are not merged with those of other SMs,
/// so the hint slows down lines that several SMs need.
TILEWEFT_DEVICE void tma_load_once(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(shared_address(&barrier)), "l"(evict_first)
      : "memory");
}

/// As `tma_load`, to the same place and barrier in every block of the cluster whose bit is set in `blocks`. If `once`,
/// it has the hint of `tma_load_once`.
TILEWEFT_DEVICE void tma_load_multicast(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier,
                                        std::uint16_t blocks, bool once = false) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(shared_address(&barrier)), "h"(blocks),
      "l"(once ? evict_first : evict_normal)
      : "memory");
}

/// As `tma_load`, from a map of five dimensions.
TILEWEFT_DEVICE void tma_load_5d(void* to, const TensorMap& map, const Coordinates5& at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(&barrier))
      : "memory");
}

/// Starts bringing such a box into L2.
TILEWEFT_DEVICE void tma_prefetch_5d(const TensorMap& map, const Coordinates5& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

/// Starts bringing whole, aligned vectors into L2.
TILEWEFT_DEVICE void bulk_prefetch(const std::byte* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

/// Starts fetching the map itself, which its first use would wait for.
TILEWEFT_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Rows outside the tensor are dropped, but the end of a row is clipped only to whole 16 bytes.
TILEWEFT_DEVICE void tma_store(const TensorMap& map, Coordinates at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(shared_address(from))
               : "memory");
}

/// Closes a group of this thread's stores.
TILEWEFT_DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's newest `Pending` groups have read their shared memory. The data need not have
/// reached global memory, so this is not enough before a signal.
template <int Pending>
TILEWEFT_DEVICE void tma_wait_until_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// Waits until all of this thread's groups have reached global memory.
TILEWEFT_DEVICE void tma_wait_until_stored() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// Orders ordinary accesses to shared memory before TMA's.
TILEWEFT_DEVICE void fence_shared_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Orders ordinary writes to global memory, once acquired, before TMA's reads.
TILEWEFT_DEVICE void fence_global_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// As `tma_load`, in im2col mode: a line for each of 64 positions of the filter, which run on across rows and images.
/// If `blocks` is not 0, it is as `tma_load_multicast`.
TILEWEFT_DEVICE void tma_load_im2col(void* to, const TensorMap& map, ImageCoordinates at, Mbarrier& barrier,
                                     std::uint16_t blocks) {
  asm volatile(
      "{ .reg .pred many; setp.ne.b16 many, %9, 0;"
      "  @many cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
      "    [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;"
      "  @!many cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      "    [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(shared_address(&barrier)), "h"(at.tap_w),
      "h"(at.tap_h), "h"(blocks)
      : "memory");
}

/// Copies whole, aligned vectors to shared memory in the background, and credits `barrier`. If `once`, the lines are
/// the first to leave L2.
TILEWEFT_DEVICE void bulk_copy(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool once) {
  asm volatile(
      "{ .reg .pred once; setp.ne.b32 once, %4, 0;"
      "  @once cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "    [%0], [%1], %2, [%3], %5;"
      "  @!once cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; }" ::"r"(
          shared_address(to)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "r"(static_cast<int>(once)), "l"(evict_first)
      : "memory");
}

}  // namespace tileweft::detail::ptx
