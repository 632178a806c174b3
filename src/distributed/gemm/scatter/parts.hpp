#pragma once

#include "distributed/gemm/scatter/comm_warp.hpp"
#include "distributed/gemm/scatter/epilogue.hpp"
#include "kernels/mainloop/config.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::distributed {

/// The GEMM kernel's configuration for `ScatterProtocol`. Consumers store each finished tile in this rank's term, or in
/// other ranks' heaps. The first spare warp reports the tiles. The other two may move chunks, as the consumers do once
/// they have no more tiles.
template <Tier T>
struct Scatter : LocalConfig {
  using Params = ScatterParams;
  using Destination = Params::Destination;
  static constexpr std::string_view name = Params::name;
  static constexpr bool has_comm_warps = true;
  static constexpr bool halves = false;
  static constexpr bool idle_clusters = true;
  static constexpr int producer_registers = 120;
  static constexpr int consumer_registers = 192;

  using Shared = Handover;
  using Epilogue = ScatterEpilogue<T>;

  struct CommWarp : LocalConfig::CommWarp {
    TILEWEFT_DEVICE static void open(const Params& params, Shared& shared) {
      ptx::init(shared.may_write, 1);
      ptx::init(shared.written, Hopper::consumer_warps);
      if (!params.protocol.transfer.runs_beside) return;
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }

    TILEWEFT_DEVICE static void run(const Params& params, Shared& shared, int warp) {
      if (warp == 0) return report_tiles(params, shared);
      if constexpr (T == Tier::sm90) move_chunks<ScatterCommWarp>(params.protocol, phase_of_spare(params, warp));
    }

    TILEWEFT_DEVICE static void assist(const Params& params, Shared& /*shared*/) {
      const TransferParams& transfer = params.protocol.transfer;
      const int warp = ptx::thread_index() / warp_size;
      int phase = cluster_of<T>(params.mainloop) >= params.mainloop.schedule.clusters ? transfer.round_robin_phase(warp)
                                                                                      : transfer.assisted_phase;
      if (T != Tier::sm90 && warp < warps_per_warpgroup)
        phase = warp < 2 ? int{phase_count} : phase_of_spare(params, warp - 1);
      move_chunks<ScatterCommWarp>(params.protocol, phase);
    }

    TILEWEFT_DEVICE static void close(const Params& params) { Transfer::close(params.protocol.transfer); }
  };

  TILEWEFT_DEVICE static int phase_of_spare(const Params& params, int warp) {
    return params.protocol.transfer.phase_of_spare((warp - 1) * ptx::block_count() + ptx::block_index());
  }

  /// Tells every rank about each tile that this block's consumers have stored. A release at system scope waits for the
  /// earlier stores to land, so it is made by a warp of its own, where it stalls no consumer.
  TILEWEFT_DEVICE static void report_tiles(const Params& params, Shared& shared) {
    const Transfer transfer(params.protocol.transfer);
    if (ptx::block_index() == 0) transfer.announce();
    const bool may_send = params.destination == Destination::keeps ? transfer.is_healthy() : transfer.meet();
    if (ptx::lane_index() == 0) shared.may_send = may_send;
    int step = 0;
    for (TileRange tiles = tiles_of<T, idle_clusters>(params.mainloop); tiles != TileRange::end(); ++tiles, ++step) {
      if (ptx::lane_index() == 0) ptx::arrive(shared.may_write);
      ptx::wait(shared.written, step % 2);
      ptx::sync_warp();
      if (may_send) transfer.report_to_all(ptx::block_index(), step);
    }
  }
};

}  // namespace tileweft::detail::distributed
