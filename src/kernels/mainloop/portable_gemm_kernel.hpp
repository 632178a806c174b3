#pragma once

#include <utility>

#include "kernels/loader/async_copy.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail {

/// As `GemmLoader`, but every consumer thread loads. See `AsyncCopyLoader`.
template <class Loader, class Params>
concept PortableLoader = requires(Loader loader, const Params& params, Anything& shared, AnyTile tile,
                                  StageCopier copier, Anything for_each_step) {
  Loader(params, shared);
  loader.wait_until_ready(tile);
  // Calls `for_each_step(action)`, where `action(stage, step, is_wanted)` starts this thread's copies.
  loader.load(tile, copier, for_each_step);
};

/// As `GemmMma`, but the operands pass through registers. See `MmaSync`.
template <class Mma>
concept PortableMma = requires(Mma mma, Mma::Accumulators accumulators, Mma::Slice held, const Mma::Stage& stage) {
  Mma(0U);
  held = mma.read(stage, 0);
  mma.multiply(accumulators, held, stage, 0);
  mma.row_of(0) + mma.column();
};

/// The GEMM kernel for the portable tier, a multistage `cp.async` and `mma.sync` pipeline. It takes the same
/// schedulers, epilogues and communication as `GemmKernel`. But no warp can lend another its registers, so the eight
/// consumer warps load as well as multiply, and synchronise once in every K step:
///
///     tensor cores   | slice 0 | slice 1 | slice 2 | slice 3 | slice 0 ...
///     registers      | read 1  | read 2  | read 3  | read the next stage's 0
///     copies                                       ^ sync, then refill the stage that has just been read
///
/// A kernel that communicates has four more warps, which come first in the block as they do on Hopper. Every warp calls
/// `Comm::assist`, so that one copy of the code can serve both kinds of warp.
template <class Loader, PortableMma Mma, class Scheduler, GemmEpilogue Epilogue, class Comm = NoCommunication>
  requires PortableLoader<Loader, typename Epilogue::Params> && GemmScheduler<Scheduler, typename Epilogue::Params> &&
           GemmCommunication<Comm, typename Epilogue::Params>
struct PortableGemmKernel {
  using Params = Epilogue::Params;
  using Shape = Mma::Shape;
  using Stage = Shape::Stage;
  static_assert(Scheduler::teams == 1 && Epilogue::storing_steps == 0, "nothing overlaps this mainloop");

  static constexpr int spare_warps = Comm::registers > 0 ? warps_per_warpgroup : 0;
  static constexpr int consumer_threads = Shape::consumer_warps * warp_size;
  static constexpr int threads = spare_warps * warp_size + consumer_threads;
  static constexpr int blocks_per_sm = 1;

  /// One KiB is left for `Comm::Shared`.
  static constexpr int stages = (Shape::gpu.shared_bytes - 1024) / sizeof(Stage);

  struct Shared {
    union {
      std::array<Stage, stages> ring;
      Epilogue::Shared epilogue;
    };
    Comm::Shared comm;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if constexpr (spare_warps > 0) {
      if (warp == 1 && ptx::elect_one()) Comm::open(params, shared.comm);
      ptx::sync_block();
    }
    if (warp >= spare_warps) {
      consume(params, shared, warp - spare_warps);
    } else if (warp > 0) {
      Comm::run(params, shared.comm, warp - 1);
    }
    Comm::assist(params, shared.comm);
    Comm::close(params);
  }

 private:
  TILEWEFT_DEVICE static void sync() { ptx::sync_named(1, consumer_threads); }

  /// Made anew at each use, to leave the registers to the accumulators.
  TILEWEFT_DEVICE static Mma mma_of_this_warp() {
    return Mma((ptx::opaque(ptx::thread_index()) / warp_size - spare_warps) & (Shape::consumer_warps - 1));
  }

  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    Epilogue epilogue(params, shared, warp);
    for (auto tile : Scheduler::tiles_of(params.mainloop.schedule)) {
      const StageCopier copier(ptx::opaque(ptx::thread_index() - spare_warps * warp_size));
      Loader loader(params, shared);
      if (warp == 0) loader.wait_until_ready(tile);
      sync();  // Also, the epilogue shares memory with the ring, so every warp must have left it.
      typename Mma::Accumulators accumulators{};
      loader.load(tile, copier, [&](const auto& load) { mainloop(shared, tile, accumulators, load); });
      const Mma mma = mma_of_this_warp();
      tile.column += mma.column();
      TILEWEFT_UNROLL
      for (int i = 0; i < Mma::accumulator_count; ++i) {
        auto&& accumulator = as_floats(accumulators[i], params.mainloop.keeps_integers);
        epilogue.write(accumulator, tile, tile.row + mma.row_of(i));
      }
    }
    epilogue.finish();
  }

  /// Multiplies one tile. Past its last step the copies only zero-fill, so that the loop has no branch and the compiler
  /// can interleave them with the `mma` instructions. The ring is free on return.
  TILEWEFT_DEVICE static void mainloop(Shared& shared, const Tile& tile, Mma::Accumulators& accumulators,
                                       const auto& load) {
    const auto fill = [&](int stage, int step) {
      load(shared.ring[stage], step, step < tile.k_end);
      ptx::commit_copies();
    };
    TILEWEFT_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) fill(stage, tile.k_begin + stage);
    ptx::wait_for_groups<stages - 1>();
    sync();

    const Mma mma = mma_of_this_warp();
    int stage = 0;
    typename Mma::Slice held = mma.read(shared.ring[stage], 0);
    TILEWEFT_NO_UNROLL
    for (int step = tile.k_begin; step < tile.k_end; ++step) {
      TILEWEFT_UNROLL
      for (int slice = 1; slice < Shape::slices; ++slice) mma.multiply(accumulators, held, shared.ring[stage], slice);
      ptx::wait_for_groups<stages - 2>();
      sync();
      const int spent = std::exchange(stage, stage + 1 < stages ? stage + 1 : 0);
      mma.multiply(accumulators, held, shared.ring[stage], 0);
      fill(spent, step + stages);
    }
    ptx::wait_for_groups<0>();
    sync();
  }
};

}  // namespace tileweft::detail
