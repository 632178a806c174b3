#pragma once

#include <concepts>

#include "kernels/mainloop/pipeline.hpp"
#include "kernels/mainloop/stagger.hpp"
#include "kernels/mainloop/warp_arrival.hpp"
#include "kernels/scheduler/schedulers.hpp"
#include "kernels/tile/accumulator.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

// The GEMM kernel for Hopper, and what it asks of its parts.

namespace tileweft::detail {

/// In a concept, stands for a callback, or for all of the kernel's shared memory.
struct Anything {};

/// In a concept, stands for the scheduler's tiles, which may add fields to `Tile`.
struct AnyTile {
  template <std::derived_from<Tile> Own>
  operator Own() const;
};

/// Brings the operands into shared memory, as `TmaLoader` does.
template <class Loader, class Params>
concept GemmLoader =
    requires(Loader loader, const Params& params, Anything& shared, AnyTile tile, Anything for_each_step) {
      requires Loader::registers > 0;   // For each producer thread.
      requires Loader::most_warps > 0;  // Producer warps take the K steps round-robin. There are 1, 2 or 4.
      { Loader::warps(params) } -> std::same_as<int>;
      Loader::prefetch(params, 0);  // By each consumer thread, first of all.
      Loader(params, shared);
      loader.wait_until_ready(tile);  // Warp-wide. Returns once the tile's operands may be read.
      // By one thread, which calls `for_each_step(bytes, action)`. As each stage becomes empty, `action(stage, step,
      // full)` must start loads that complete `bytes` bytes on the barrier `full`.
      loader.load(tile, for_each_step);
    };

/// A loader whose lanes all copy, as they must to gather rows. Every producer warp takes part in every step.
template <class Loader, class Params>
concept GatheringLoader = requires(Loader loader, const Params& params, AnyTile tile, Anything for_each_step) {
  requires Loader::registers > 0 && Loader::most_warps > 0;
  { Loader::warps(params) } -> std::same_as<int>;
  { Loader::arrivals(params) } -> std::same_as<int>;  // Those that fill a stage.
  Loader::prefetch(params, 0);
  Loader(params, 0);  // By each producer warp, with its index.
  // Warp-wide, and calls `for_each_step(action)`. `action(stage, step, full)` starts the copies, and arrives on `full`.
  loader.load(tile, for_each_step);
  Loader::acquire(params);  // By each consumer thread, between a stage's filling and its multiplication.
};

/// Multiplies the stages on the tensor cores, as `Wgmma` does.
template <class Mma>
concept GemmMma = requires(Mma mma, Mma::template Accumulators<16> accumulators, const Mma::Shape::Stage& stage) {
  requires Mma::warps > 0;            // The warps that share a tile, which are a *team*.
  Mma(0);                             // By each consumer warp, with its index.
  Mma::pin(accumulators);             // Before a tile's first step.
  mma.multiply(accumulators, stage);  // On return, the previous step's stage is no longer read.
  Mma::wait(accumulators);            // After the last step.
  { mma.row_of(0) } -> std::same_as<int>;
};

/// Every warp works out the same tiles, from the schedule alone.
template <class Scheduler, class Params>
concept HasStaticTiles = requires(Scheduler::Shared& shared, const Params& params) {
  Scheduler::init(shared);  // By one thread, to initialise barriers.
  { *Scheduler::tiles_of(params.mainloop.schedule) } -> std::derived_from<Tile>;  // A range, such as `TileRange`.
};

/// The first producer warp deals the tiles to all warps, once their operands may be read and their results written. The
/// epilogue is told of each tile beforehand, by `begin(tile)`.
template <class Scheduler, class Params>
concept HasDynamicTiles = requires(Scheduler::Shared& shared, const Params& params, int warps, bool deals) {
  Scheduler::init(shared, warps);
  { *Scheduler::tiles_of(params.mainloop.schedule, shared, deals) } -> std::derived_from<Tile>;
};

/// Decides which tiles a block computes, and which of its warps take each. See `StaticScheduler`.
template <class Scheduler, class Params>
concept GemmScheduler =
    requires(Scheduler scheduler, Scheduler::Shared& shared, AnyTile tile, Anything compute, Anything skip) {
      requires HasStaticTiles<Scheduler, Params> || HasDynamicTiles<Scheduler, Params>;
      requires Scheduler::teams > 0;
      Scheduler(shared, 0);  // By each consumer warp, with its team.
      // Calls `compute.operator()<Width>(tile)`, or `skip(tile)` if the tile has nothing for this warpgroup.
      scheduler.dispatch(tile, compute, skip);
      scheduler.wait_for_turn();  // Before a tile's first step,
      scheduler.end_turn();       // and once its last step has been issued.
    };

/// Decides what becomes of the finished accumulators, as `StoreEpilogue` does. It also names the kernel's `Params`,
/// which have a member `mainloop`, such as `MainloopParams`.
template <class Epilogue>
concept GemmEpilogue = requires(Epilogue epilogue, const Epilogue::Params& params, Epilogue::Shared& own,
                                Anything& shared, Accumulator<16>& accumulator, AnyTile tile) {
  requires Epilogue::register_limit >= 0;  // Above 0, threads start with so few that another kernel fits beside them.
  Epilogue::init(own);                     // By one thread, to initialise barriers.
  Epilogue(params, shared, 0);             // By each consumer warp, with its index.
  epilogue.write(accumulator, tile, 0);    // For each accumulator, with its first row in the output.
  // An epilogue may hold a tile back, and store a part of it after each of the next tile's first K steps.
  requires Epilogue::storing_steps >= 0;
  epilogue.store_held(0);
  epilogue.finish();  // After the last tile.
};

/// Moves data between ranks, while the other parts compute.
template <class Comm, class Params>
concept GemmCommunication = requires(const Params& params, Comm::Shared& shared) {
  requires Comm::registers >= 0;  // For each thread of the communication warps.
  Comm::open(params, shared);     // By one thread, before all else.
  Comm::run(params, shared, 0);   // By warps 1 to 3, the *spare* warps, numbered from 0.
  Comm::after_last_load();        // By the producer.
  Comm::assist(params, shared);   // By each consumer warp, after its last tile.
  Comm::close(params);            // By every thread, last.
};

/// For a GEMM that needs nothing from another rank. The next kernel may start early, by programmatic dependent launch
/// (PDL), as soon as every block has asked for its last operands.
struct NoCommunication {
  static constexpr int registers = 0;
  struct Shared {};

  TILEWEFT_DEVICE static void open(const auto& /*params*/, Shared& /*shared*/) {}
  TILEWEFT_DEVICE static void run(const auto& /*params*/, Shared& /*shared*/, int /*warp*/) {}
  TILEWEFT_DEVICE static void after_last_load() {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
  }
  TILEWEFT_DEVICE static void assist(const auto& /*params*/, Shared& /*shared*/) {}
  TILEWEFT_DEVICE static void close(const auto& /*params*/) {}
};

/// The kernel is warp-specialised:
///
///     warp 0      producer        for each tile and K step: Loader -> a ring of stages in shared memory
///     warps 1-3   communication   Comm, if the kernel works across ranks
///     warps 4 on  consumers       for each tile: stages -> Mma (the mainloop) -> Epilogue
///
/// The producer and the consumers each walk the `Scheduler`'s tiles, and meet only in the `Pipeline`, so the producer
/// loads the next tile during the epilogue. The blocks of a cluster tile multicast to each other, so a stage is empty
/// only when the consumers of all those blocks have released it. Under PDL the kernel may start before the previous
/// kernel has ended, so each warp waits for that kernel before it touches global memory.
template <class Loader, GemmMma Mma, class Scheduler, GemmEpilogue Epilogue, class Comm = NoCommunication>
  requires(GemmLoader<Loader, typename Epilogue::Params> || GatheringLoader<Loader, typename Epilogue::Params>) &&
          GemmScheduler<Scheduler, typename Epilogue::Params> && GemmCommunication<Comm, typename Epilogue::Params>
struct GemmKernel {
  using Params = Epilogue::Params;
  using Shape = Mma::Shape;
  using Stage = Shape::Stage;

  static constexpr int consumer_warps = Scheduler::teams * Mma::warps;
  static constexpr int threads = (warps_per_warpgroup + consumer_warps) * warp_size;
  static constexpr int blocks_per_sm = 1;

  /// Registers per thread. The threads start with equal shares, and the first warpgroup gives the consumers what it
  /// does not need (`setmaxnreg`). A lone consumer warpgroup without a limit already has all that it can use.
  static constexpr int register_limit = Epilogue::register_limit;
  static constexpr int share = register_limit > 0 ? register_limit : 65536 / threads / 8 * 8;
  static constexpr int producer_registers = std::max(Loader::registers, Comm::registers);
  static constexpr int consumer_registers = share + (share - producer_registers) / (2 * consumer_warps) * 8;
  static constexpr bool moves_registers = consumer_registers < 256;

  /// As many stages as fit. One KiB is left for barriers and alignment.
  static constexpr int stages =
      (Shape::gpu.shared_bytes / 1024 - 1 - sizeof(typename Epilogue::Shared) / 1024) * 1024 / sizeof(Stage);
  static_assert(stages >= Loader::most_warps, "a producer warp could mistake one lap for another");
  static_assert(Epilogue::storing_steps == 0 || (Scheduler::teams == 1 && Mma::accumulator_count == 1),
                "an epilogue can hold back only one accumulator, until the block's next tile");

  struct Shared {
    std::array<Stage, stages> ring;
    Epilogue::Shared epilogue;
    Comm::Shared comm;
    Pipeline<stages> pipeline;
    Scheduler::Shared scheduler;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    // The broadcast lets the compiler see that the whole warp takes one branch.
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    // The consumers initialise the mbarriers. The cluster barrier keeps every warp from using them before that.
    if (warp < warps_per_warpgroup) {
      ptx::arrive_in_cluster();
      if constexpr (moves_registers) ptx::shrink_registers<producer_registers>();
      if (warp < Loader::warps(params)) {
        produce(params, shared, warp);
      } else {
        ptx::wait_for_cluster();
        Comm::run(params, shared.comm, warp - 1);
      }
    } else {
      set_up(params, shared, warp - warps_per_warpgroup);
      ptx::arrive_in_cluster();
      Loader::prefetch(params, ptx::thread_index() - warps_per_warpgroup * warp_size);
      ptx::sync_warp();
      ptx::wait_for_cluster();
      if constexpr (moves_registers) ptx::grow_registers<consumer_registers>();
      consume(params, shared, warp - warps_per_warpgroup);
      Comm::assist(params, shared.comm);
    }
    Comm::close(params);
  }

 private:
  static constexpr bool is_dynamic = HasDynamicTiles<Scheduler, Params>;
  using Cursor = Pipeline<stages>::Cursor;
  /// The lag is about a microsecond of one warpgroup's steps. Narrow tiles have too short an epilogue to gain.
  using Stagger = detail::Stagger < Mma::warps / warps_per_warpgroup, Shape::columns<112 ? 0 : std::min(stages - 1, 4)>;

  /// Prefetches the tensor maps and initialises the barriers. The consumers do this while the producer works out its
  /// first tile: the block that starts last also ends last, so every cycle before its first load counts.
  TILEWEFT_DEVICE static void set_up(const Params& params, Shared& shared, int warp) {
    if (warp == 1 && params.mainloop.schedule.k_steps > 0 && ptx::elect_one()) {
      ptx::prefetch_map(params.mainloop.a.map);
      ptx::prefetch_map(params.mainloop.b.map);
    }
    if (warp == 2 && ptx::elect_one()) {
      int arrivals = 1;
      if constexpr (GatheringLoader<Loader, Params>) arrivals = Loader::arrivals(params);
      shared.pipeline.init(arrivals, Mma::warps * params.mainloop.schedule.tiling.tiles_per_cluster());
      if constexpr (is_dynamic) {
        Scheduler::init(shared.scheduler, Loader::warps(params) + consumer_warps);
      } else {
        Scheduler::init(shared.scheduler);
      }
      Epilogue::init(shared.epilogue);
      Comm::open(params, shared.comm);
      ptx::fence_barrier_init();
    }
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE static auto tiles_of(const Params& params, Shared& shared, bool deals) {
    if constexpr (is_dynamic) {
      return Scheduler::tiles_of(params.mainloop.schedule, shared.scheduler, deals);
    } else {
      return Scheduler::tiles_of(params.mainloop.schedule);
    }
  }

  /// A producer warp: one elected thread issues the loads of every `warps`th K step.
  TILEWEFT_DEVICE static void produce(const Params& params, Shared& shared, int warp)
    requires GemmLoader<Loader, Params>
  {
    const int warps = Loader::warps(params);
    Loader loader(params, shared);
    auto tiles = Scheduler::tiles_of(params.mainloop.schedule);
    auto tile = *tiles;
    // Makes the compiler work out the first tile before the wait, and not after it.
    for (int* field : {&tile.batch, &tile.row, &tile.column, &tile.k_begin, &tile.k_end}) *field = ptx::opaque(*field);
    ptx::wait_for_cluster();
    Cursor cursor;                   // At the tile's first step.
    int first = warp & (warps - 1);  // This warp's first step, counted from there.
    const auto for_each_step = [&](int bytes, const auto& action) {
      Cursor own = cursor;
      own.hop(first);
      ptx::wait_for_earlier_kernel();
      TILEWEFT_NO_UNROLL
      for (int step = tile.k_begin + first; step < tile.k_end; step += warps, own.hop(warps)) {
        Mbarrier& full = shared.pipeline.full[own.stage];
        shared.pipeline.wait_until_empty(own);
        ptx::arrive_expecting(full, bytes);
        action(shared.ring[own.stage], step, full);
      }
    };
    for (; tiles != TileRange::end(); ++tiles, tile = *tiles) {
      loader.wait_until_ready(tile);
      if (ptx::elect_one()) loader.load(tile, for_each_step);
      ptx::sync_warp();
      cursor.skip(tile.steps());
      first = (first - tile.steps()) & (warps - 1);
    }
    Comm::after_last_load();
    // A block must not exit while another may still arrive on its barriers, so wait until every stage is released.
    TILEWEFT_NO_UNROLL
    for (int i = 0; i < stages && params.mainloop.schedule.tiling.tiles_per_cluster() > 1 && first == 0;
         ++i, cursor.advance())
      shared.pipeline.wait_until_empty(cursor);
  }

  /// A producer warp that gathers. Its grid has no clusters.
  TILEWEFT_DEVICE static void produce(const Params& params, Shared& shared, int warp)
    requires GatheringLoader<Loader, Params>
  {
    Loader loader(params, warp);
    ptx::wait_for_cluster();
    Cursor cursor;
    for (const auto tile : tiles_of(params, shared, warp == 0)) {
      loader.load(tile, [&](const auto& action) {
        TILEWEFT_NO_UNROLL
        for (int step = tile.k_begin; step < tile.k_end; ++step, cursor.advance()) {
          shared.pipeline.wait_until_empty(cursor);
          action(shared.ring[cursor.stage], step, shared.pipeline.full[cursor.stage]);
        }
      });
    }
    Comm::after_last_load();
    ptx::wait_for_copies();
  }

  /// A consumer warp: the mainloop and then the epilogue, for every tile.
  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const Mma mma(warp);
    Scheduler scheduler(shared.scheduler, warp / Mma::warps);
    Epilogue epilogue(params, shared, warp);
    Cursor cursor;
    auto tiles = tiles_of(params, shared, false);
    // Where stores are hidden in the mainloop, so is finding the next tile. Little is then left between two tiles.
    constexpr bool looks_ahead = Epilogue::storing_steps > 0 && !is_dynamic;
    auto next = looks_ahead ? *tiles : decltype(*tiles){};
    const auto after_step = [&](int step) {
      epilogue.store_held(step);
      if (looks_ahead && step == Epilogue::storing_steps - 1) next = *tiles;
    };
    const auto compute = [&]<int Width>(const decltype(next)& tile) {
      typename Mma::template Accumulators<Width> accumulators{};
      const Stagger stagger(params.mainloop.schedule.staggers && tile.steps() > stages + Epilogue::storing_steps, warp);
      mainloop(params, shared, mma, scheduler, stagger, cursor, tile, accumulators, after_step);
      if constexpr (!is_dynamic) ptx::wait_for_earlier_kernel();
      TILEWEFT_UNROLL
      for (int i = 0; i < Mma::accumulator_count; ++i) {
        auto&& accumulator = as_floats(accumulators[i], params.mainloop.keeps_integers);
        epilogue.write(accumulator, tile, tile.row + mma.row_of(i));
      }
    };
    const auto skip = [&](const Tile& tile) {
      if (Scheduler::teams > 1) return cursor.skip(tile.steps());
      if (looks_ahead) next = *tiles;
      // The stages of its own team's tile wait for this warp, though it reads none of them.
      TILEWEFT_NO_UNROLL
      for (int step = 0; step < tile.steps(); ++step, cursor.advance()) {
        shared.pipeline.wait_until_full(cursor);
        arrive_as_warp(shared.pipeline.empty[cursor.stage]);
      }
    };
    while (tiles != TileRange::end()) {
      const auto tile = looks_ahead ? next : *tiles;
      ++tiles;
      if constexpr (is_dynamic) epilogue.begin(tile);
      scheduler.dispatch(tile, compute, skip);
    }
    epilogue.finish();
  }

  /// Multiplies one tile. One step is always in flight: a stage is released only after the next step has been issued,
  /// so the tensor cores never wait for a barrier. `after_step` is called for each of the epilogue's `storing_steps`,
  /// even if the tile has fewer steps.
  TILEWEFT_DEVICE static void mainloop(const Params& params, Shared& shared, const Mma& mma, Scheduler& scheduler,
                                       const Stagger& stagger, Cursor& cursor, const Tile& tile, auto& accumulators,
                                       const auto& after_step) {
    const Schedule& schedule = params.mainloop.schedule;
    scheduler.wait_for_turn();
    // Lane i tells block i of the cluster tile that this warp has finished reading a stage.
    const int blocks = schedule.tiling.tiles_per_cluster();
    const auto release = [&, lane = ptx::lane_index(), first = position_of<Shape>(schedule).split * blocks](int stage) {
      if (lane < blocks) ptx::arrive_in_block(shared.pipeline.empty[stage], first + lane);
      ptx::sync_warp();
    };
    int previous = 0;
    const auto take_step = [&](bool is_first) {
      shared.pipeline.wait_until_full(cursor);
      if constexpr (GatheringLoader<Loader, Params>) Loader::acquire(params);
      mma.multiply(accumulators, shared.ring[cursor.stage]);
      if (!is_first) release(previous);
      previous = cursor.stage;
      cursor.advance();
    };
    Mma::pin(accumulators);
    TILEWEFT_UNROLL
    for (int step = 0; step < Epilogue::storing_steps; ++step) {
      if (tile.k_begin + step < tile.k_end) take_step(step == 0);
      after_step(step);
    }
    TILEWEFT_NO_UNROLL
    for (int step = tile.k_begin + Epilogue::storing_steps; step < tile.k_end; ++step) {
      stagger.before_step(tile.k_end - step);
      take_step(step == tile.k_begin);
    }
    stagger.after_last_step();
    scheduler.end_turn();
    Mma::wait(accumulators);
    if (tile.k_begin < tile.k_end) release(previous);
  }
};

}  // namespace tileweft::detail
