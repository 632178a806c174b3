#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

/// Copies whole, aligned vectors to shared memory in the background, and credits `barrier`. If `once`, the lines are
/// the first to leave L2.
TILEWEFT_DEVICE void bulk_copy(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool once) {
  asm volatile(
      "{ .reg .pred once; .reg .b64 policy; setp.ne.b32 once, %4, 0;"
      "  createpolicy.fractional.L2::evict_first.b64 policy;"
      "  @once cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "    [%0], [%1], %2, [%3], policy;"
      "  @!once cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; }" ::"r"(
          shared_address(to)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "r"(static_cast<int>(once))
      : "memory");
}

/// Starts bringing whole, aligned vectors into L2.
TILEWEFT_DEVICE void bulk_prefetch(const std::byte* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

}  // namespace tileweft::detail::ptx
