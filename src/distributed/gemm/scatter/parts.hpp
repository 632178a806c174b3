#pragma once

#include "comm/roll_call.hpp"
#include "distributed/gemm/fused_communication.hpp"
#include "distributed/gemm/scatter/comm_warp.hpp"
#include "distributed/gemm/scatter/epilogue.hpp"
#include "kernels/loader/tma.hpp"
#include "kernels/mainloop/mma_sync.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"
#include "kernels/mainloop/table.hpp"
#include "kernels/mainloop/wgmma.hpp"

// The GEMM kernel of `ScatterProtocol`, and its parts. Consumers store each finished tile in this rank's term, or in
// other ranks' heaps. The first spare warp reports the tiles. The other two may move chunks, as the consumers do once
// they have no more tiles.
//
// A chunk waits for the tiles of other blocks. So no warp moves chunks until a `RollCall` shows that all have started.
// A block that has finished its tiles by then exits, which makes room for the others, and the last ones move the
// chunks.

namespace tileweft::detail::distributed {

/// The grid may have more clusters than the schedule. Those have no tiles, and only communicate.
template <class Shape>
struct ScatterScheduler : StaticScheduler<Shape> {
  using StaticScheduler<Shape>::StaticScheduler;

  TILEWEFT_DEVICE static bool is_idle(const Schedule& schedule) {
    return cluster_of<Shape>(schedule) >= schedule.clusters;
  }
  TILEWEFT_DEVICE static TileRange tiles_of(const Schedule& schedule) {
    const TileRange tiles = StaticScheduler<Shape>::tiles_of(schedule);
    return is_idle(schedule) ? tiles.idle() : tiles;
  }
};

template <class Shape>
struct ScatterCommunication : FusedCommunication {
  static constexpr int registers = 120;
  using Shared = Handover;

  TILEWEFT_DEVICE static void open(const ScatterParams& params, Shared& shared) {
    ptx::init(shared.has_answered, 1);
    ptx::init(shared.may_write, 1);
    ptx::init(shared.written, Shape::consumer_warps);
    if (!params.protocol.transfer.runs_beside) return;
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
  }

  TILEWEFT_DEVICE static void run(const ScatterParams& params, Shared& shared, int warp) {
    if (warp == 0) return report_tiles(params, shared);
    if constexpr (!spare_warps_assist) communicate(params, shared, phase_of_spare(params, warp));
  }

  TILEWEFT_DEVICE static void assist(const ScatterParams& params, Shared& shared) {
    const TransferParams& transfer = params.protocol.transfer;
    const int warp = ptx::thread_index() / warp_size;
    int phase = ScatterScheduler<Shape>::is_idle(params.mainloop.schedule) ? transfer.round_robin_phase(warp)
                                                                           : transfer.assisted_phase;
    if (spare_warps_assist && warp < warps_per_warpgroup)
      phase = warp < 2 ? int{phase_count} : phase_of_spare(params, warp - 1);
    communicate(params, shared, phase);
  }

 private:
  /// Where all warps have the same registers, they share one copy of the code that moves chunks.
  static constexpr bool spare_warps_assist = !Shape::gpu.moves_registers;

  TILEWEFT_DEVICE static int phase_of_spare(const ScatterParams& params, int warp) {
    return params.protocol.transfer.phase_of_spare((warp - 1) * ptx::block_count() + ptx::block_index());
  }

  /// Moves chunks from the `planned` phase on. That plan needs every block, so without them warps start at the first.
  TILEWEFT_DEVICE static void communicate(const ScatterParams& params, Shared& shared, int planned) {
    using Result = comm::RollCall::Result;
    const TransferParams& transfer = params.protocol.transfer;
    if (transfer.runs_beside) return;
    ptx::wait(shared.has_answered, 0);
    const Result blocks = comm::RollCall(transfer.call.world).await();
    if (blocks != Result::missing)
      move_chunks<ScatterCommWarp>(params.protocol, blocks == Result::together ? planned : transfer.first_phase());
  }

  /// Tells every rank about each tile that this block's consumers have stored. A release at system scope waits for the
  /// earlier stores to land, so it is made by a warp of its own, where it stalls no consumer.
  TILEWEFT_DEVICE static void report_tiles(const ScatterParams& params, Shared& shared) {
    const Transfer transfer(params.protocol.transfer);
    if (ptx::block_index() == 0) transfer.announce();
    if (ptx::lane_index() == 0) {
      comm::RollCall(params.protocol.transfer.call.world).answer();
      ptx::arrive(shared.has_answered);
    }
    ptx::sync_warp();
    const bool may_send =
        params.destination == ScatterParams::Destination::keeps ? transfer.is_healthy() : transfer.meet();
    if (ptx::lane_index() == 0) shared.may_send = may_send;
    int step = 0;
    for (TileRange tiles = ScatterScheduler<Shape>::tiles_of(params.mainloop.schedule); tiles != TileRange::end();
         ++tiles, ++step) {
      if (ptx::lane_index() == 0) ptx::arrive(shared.may_write);
      ptx::wait(shared.written, step % 2);
      ptx::sync_warp();
      if (may_send) transfer.report_to_all(ptx::block_index(), step);
    }
  }
};

template <class Shape>
using ScatterGemm = GemmKernel<TmaLoader<Shape>, Wgmma<Shape>, ScatterScheduler<Shape>, ScatterEpilogue<Shape>,
                               ScatterCommunication<Shape>>;

/// The epilogue expects one full-width accumulator from each warp.
template <class Shape>
using PortableScatterGemm =
    PortableGemmKernel<AsyncCopyLoader<Shape>, MmaSync<Shape, Shape::columns>, ScatterScheduler<Shape>,
                       ScatterEpilogue<Shape>, ScatterCommunication<Shape>>;

}  // namespace tileweft::detail::distributed
