#include "distributed/gemm/gather/comm_warp.hpp"
#include "distributed/gemm/scatter/comm_warp.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/companion.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::distributed {
namespace {

/// Carries all the parcels of a call: before its GEMM, after it, or beside it.
template <class Courier, class Route>
struct Couriers {
  using Params = Route;
  struct Shared {};
  static constexpr int threads = CourierKernel::warps * warp_size;
  static constexpr int blocks_per_sm = 1;

  TILEWEFT_DEVICE static void run(const Params& route, Shared& /*shared*/) {
    const RelayParams& relay = route.relay;
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if (relay.runs_beside) {
      ptx::run_beside_earlier_kernel();
    } else {
      ptx::wait_for_earlier_kernel();
      if (ptx::block_index() == 0 && warp == 0) comm::Signals(relay.call).announce();
    }
    carry_parcels<Courier>(route, relay.leg_in_turn(warp), relay.blocks - ptx::block_count());
    Relay::close(relay);
    // What follows in the stream waits for this kernel alone.
    ptx::wait_for_earlier_kernel();
  }
};

/// Its shared memory only keeps two blocks from sharing an SM.
template <class Courier, class Route>
Kernel couriers(Tier tier) {
  Kernel kernel = describe<Couriers<Courier, Route>>(CourierKernel::name(Route::kernel, tier), {tier});
  kernel.shared_bytes = std::min(116 << 10, shared_bytes_of(tier));
  return kernel;
}

const KernelTable table{couriers<GatherCourier, Gathering>(Tier::sm80), couriers<ScatterCourier, Delivery>(Tier::sm80),
                        couriers<GatherCourier, Gathering>(Tier::sm90), couriers<ScatterCourier, Delivery>(Tier::sm90)};

}  // namespace
}  // namespace tileweft::detail::distributed
