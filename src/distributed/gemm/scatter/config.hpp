#pragma once

#include "distributed/gemm/scatter/comm_warp.hpp"
#include "distributed/gemm/scatter/epilogue.hpp"
#include "kernels/mainloop/config.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::distributed {

/// Consumers store each finished tile in this rank's term, or in other ranks' heaps. One spare warp reports the tiles.
/// The other two may carry parcels, as the consumers do once they have no more tiles.
template <Tier T>
struct Scatter : LocalPattern {
  using Params = ScatterParams;
  using Epilogue = Params::Epilogue;
  static constexpr std::string_view name = Params::name;
  static constexpr bool has_couriers = true;
  static constexpr bool halves = false;
  static constexpr bool idle_clusters = true;
  static constexpr int producer_registers = 120;
  static constexpr int consumer_registers = 192;

  using Shared = Handover;
  using Sink = ScatterSink<T>;

  struct Courier : LocalPattern::Courier {
    TILEWEFT_DEVICE static void open(const Params& params, Shared& shared) {
      ptx::init(shared.may_write, 1);
      ptx::init(shared.written, Hopper::consumer_warps);
      if (!params.route.relay.runs_beside) return;
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }

    TILEWEFT_DEVICE static void run(const Params& params, Shared& shared, int warp) {
      if (warp == 0) return report_tiles(params, shared);
      if constexpr (T == Tier::sm90) carry_parcels<ScatterCourier>(params.route, leg_of_spare(params, warp));
    }

    TILEWEFT_DEVICE static void assist(const Params& params, Shared& /*shared*/) {
      const RelayParams& relay = params.route.relay;
      const int warp = ptx::thread_index() / warp_size;
      int leg =
          cluster_of<T>(params.loop) >= params.loop.schedule.clusters ? relay.leg_in_turn(warp) : relay.assisted_leg;
      if (T != Tier::sm90 && warp < warps_per_warpgroup)
        leg = warp < 2 ? int{leg_count} : leg_of_spare(params, warp - 1);
      carry_parcels<ScatterCourier>(params.route, leg);
    }

    TILEWEFT_DEVICE static void close(const Params& params) { Relay::close(params.route.relay); }
  };

  TILEWEFT_DEVICE static int leg_of_spare(const Params& params, int warp) {
    return params.route.relay.leg_of_spare((warp - 1) * ptx::block_count() + ptx::block_index());
  }

  /// A release at system scope waits for the stores before it to land. Here that holds up no consumer.
  TILEWEFT_DEVICE static void report_tiles(const Params& params, Shared& shared) {
    const Relay relay(params.route.relay);
    if (ptx::block_index() == 0) relay.announce();
    const bool may_send = params.epilogue == Epilogue::keeps ? relay.is_healthy() : relay.meet();
    if (ptx::lane_index() == 0) shared.may_send = may_send;
    int step = 0;
    for (Scheduler tiles = tiles_of<T, idle_clusters>(params.loop); tiles != Scheduler::end(); ++tiles, ++step) {
      if (ptx::lane_index() == 0) ptx::arrive(shared.may_write);
      ptx::wait(shared.written, step % 2);
      ptx::sync_warp();
      if (may_send) relay.report_to_all(ptx::block_index(), step);
    }
  }
};

}  // namespace tileweft::detail::distributed
