#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// A barrier's phase ends when all its arrivals, and all the bytes announced to it, have come.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE void init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

/// Together with a cluster barrier after it, makes newly initialised barriers visible to the cluster and to TMA.
TILEWEFT_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

TILEWEFT_DEVICE void arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

/// Arrives on the same barrier in the cluster's block number `block`.
TILEWEFT_DEVICE void arrive_in_block(Mbarrier& barrier, int block) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barrier)),
      "r"(block)
      : "memory");
}

/// Starts storing `value` at the same place in the cluster's block number `block`, and credits the same barrier there.
/// This block need not wait for that.
TILEWEFT_DEVICE void store_in_block(Vector& to, const Vector& value, Mbarrier& barrier, int block) {
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(
          shared_address(&to)),
      "r"(shared_address(&barrier)), "r"(block), "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]),
      "r"(value.words[3])
      : "memory");
}

/// Arrives, and holds the phase open until copies have delivered `bytes`.
TILEWEFT_DEVICE void arrive_expecting(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

/// Waits for the end of the phase with this parity. On a new barrier, parity 1 counts as ended.
TILEWEFT_DEVICE void wait(Mbarrier& barrier, int parity) {
#if TILEWEFT_ARCHITECTURE >= 90
  asm volatile(
      "{ .reg .pred ended;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "  @!ended bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{ .reg .pred ended;\n"
      "retry: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "  @!ended bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#endif
}

}  // namespace tileweft::detail::ptx
