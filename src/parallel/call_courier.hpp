#pragma once

#include "kernels/gemm_loop_sm90.hpp"
#include "world/signals.hpp"

namespace tileweft::detail {

/// The base of couriers whose kernel is a whole call on a world. Their `Params` have a `call`.
struct CallCourier : LocalPattern::Courier {
  template <class Params>
  TILEWEFT_DEVICE static void close(const Params& params) {
    ptx::sync_block();
    if (ptx::thread_index() == 0) Signals::finish(params.call);
  }
};

}  // namespace tileweft::detail
