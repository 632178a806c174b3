#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Reads of global memory that no kernel writes, so that they need not wait for the earlier one. The copy engine takes
// runs of whole, aligned vectors.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE Vector load_constant(const Vector& global) {
  Vector vector{};
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.words[0]), "=r"(vector.words[1]), "=r"(vector.words[2]), "=r"(vector.words[3])
               : "l"(&global));
  return vector;
}

/// Copies to shared memory in the background, and credits `barrier`. If `once`, the lines are the first to leave L2.
TILEWEFT_DEVICE void copy_constant(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool once) {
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

}  // namespace tileweft::detail::ptx
