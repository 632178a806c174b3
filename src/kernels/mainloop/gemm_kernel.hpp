#pragma once

#include "kernels/mainloop/config.hpp"
#include "kernels/mainloop/pipeline.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::detail {

/// The GEMM kernel for Hopper. It is warp-specialised, and `Config` supplies its parts (see `LocalConfig`).
///
///     warp 0      producer        for each tile and K step: TMA loads -> a ring of stages in shared memory
///     warps 1-3   communication   the configuration's traffic between ranks, if any
///     warps 4 on  consumers       for each tile: stages -> wgmma (the mainloop) -> epilogue, 16 rows a warp
///
/// The producer and the consumers each run the tile scheduler, and synchronise through the `Pipeline`, so the producer
/// loads the next tile during the epilogue. The blocks of a cluster tile multicast to each other, so a stage is empty
/// only when the consumers of all those blocks have released it. A `Type` of f32 is multiplied as TF32.
template <class Config, int Columns, DType Type, Major AMajor, Major BMajor>
struct GemmKernel {
  using Params = Config::Params;
  using CommWarp = Config::CommWarp;

  static constexpr int consumer_warps = Config::rows / Hopper::warp_rows;
  static constexpr int threads = (warps_per_warpgroup + consumer_warps) * warp_size;
  static constexpr int blocks_per_sm = 1;
  static constexpr int register_limit = Config::leaves_room && Columns <= 192 ? 128 : 0;
  static constexpr int consumer_registers =
      register_limit > 0 ? register_limit + (register_limit - Config::producer_registers) / (2 * consumer_warps) * 8
                         : Config::consumer_registers;

  /// Whether the producer warpgroup gives registers to the consumers (`setmaxnreg`). Otherwise every warp starts with
  /// all that it can use.
  static constexpr bool moves_registers = register_limit > 0 || consumer_warps > warps_per_warpgroup;

  /// Elements of K in a *step*, which is what one stage holds.
  static constexpr int depth = line_bytes / size_of(Type);
  static_assert(size_of(Type) == 2 || (AMajor == Major::k && BMajor == Major::k),
                "tensor cores transpose only 16-bit types");

  /// Accumulators per consumer warp. Each covers 16 rows, and they lie 64 rows apart.
  static constexpr int accumulator_count = Config::ping_pong ? 2 : 1;
  static constexpr int group_rows = warps_per_warpgroup * Hopper::warp_rows;
  /// From one consumer warpgroup's first row to the next's. In ping-pong, each warpgroup has a whole tile.
  static constexpr int rows_between_groups = Config::ping_pong ? 0 : group_rows;
  /// The columns of the narrowest tile, which is a half tile if the schedule may have any.
  static constexpr int narrowest = Config::halves && Columns == wide_tiling.columns ? Columns / 2 : Columns;

  struct Stage {
    OperandTile<Config::rows, AMajor> a;
    OperandTile<Columns, BMajor> b;
  };

  /// How many of a tile's first K steps are interleaved with storing the previous tile. It is 0 unless the epilogue
  /// defers its stores, as `DeferredStoreEpilogue` does.
  static constexpr int storing_steps = [] {
    if constexpr (requires { Config::Epilogue::storing_steps(Columns); })
      return Config::Epilogue::storing_steps(Columns);
    return 0;
  }();

  using OwnStrips = std::array<StripPair, Config::has_strips ? consumer_warps : 0>;
  using Inbox = Config::template Inbox<Columns>;

  /// As many stages as fit. Of an SM's 228 KiB, the system reserves 1 KiB, and barriers and alignment take another.
  static constexpr int stages = ((228 - 2) * 1024 - (sizeof(OwnStrips) + sizeof(Inbox)) / 1024 * 1024) / sizeof(Stage);
  using Cursor = Pipeline<stages>::Cursor;
  static_assert(!Config::has_own_loader || stages >= warps_per_warpgroup, "a loader could mistake one lap for another");

  struct Shared {
    std::array<Stage, stages> ring;
    OwnStrips strips;
    Inbox inbox;
    Config::Shared config;
    Pipeline<stages> pipeline;
    std::array<Mbarrier, 2> turns;  ///< For ping-pong: warpgroup i waits on `turns[i]` for the tensor cores.
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    // The broadcast lets the compiler see that the whole warp takes one branch.
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    // The consumers initialise the mbarriers. The cluster barrier keeps every warp from using them before that.
    if (warp < warps_per_warpgroup) {
      ptx::arrive_in_cluster();
      if constexpr (moves_registers) ptx::shrink_registers<Config::producer_registers>();
      if (warp < loaders_of(params)) {
        produce(params, shared, {warp, loaders_of(params)});
      } else {
        ptx::wait_for_cluster();
        CommWarp::run(params, shared.config, warp - 1);
      }
    } else {
      set_up(params, shared, warp - warps_per_warpgroup);
      ptx::arrive_in_cluster();
      ptx::wait_for_cluster();
      const int thread = ptx::thread_index() - warps_per_warpgroup * warp_size;
      if constexpr (Config::has_own_loader) {
        Config::Loader::prefetch(params, thread);
      } else if (Config::uses_pdl) {
        prefetch(params.mainloop, thread);
      }
      if constexpr (moves_registers) ptx::grow_registers<consumer_registers>();
      consume(params, shared, warp - warps_per_warpgroup);
      CommWarp::assist(params, shared.config);
    }

    CommWarp::close(params);
  }

 private:
  /// A producer warp's share of the K steps: every `loaders`th, starting at step `first` of the current tile.
  struct StepShare {
    int first;
    int loaders;
  };

  TILEWEFT_DEVICE static int loaders_of(const Params& params) {
    if constexpr (Config::has_own_loader) {
      return params.loaders;
    } else {
      return 1;
    }
  }

  /// Prefetches the tensor maps and initialises the barriers. The consumers do this while the producer works out its
  /// first tile: the block that starts last also ends last, so every cycle before its first load counts.
  TILEWEFT_DEVICE static void set_up(const Params& params, Shared& shared, int warp) {
    if (warp == 1 && params.mainloop.schedule.k_steps > 0 && ptx::elect_one()) {
      ptx::prefetch_map(params.mainloop.a.map);
      ptx::prefetch_map(params.mainloop.b.map);
    }
    if (warp == 2 && ptx::elect_one()) {
      shared.pipeline.init(1, consumer_warps / accumulator_count * params.mainloop.schedule.tiling.tiles_per_cluster());
      if constexpr (Config::ping_pong) {
        for (Mbarrier& turn : shared.turns) ptx::init(turn, warps_per_warpgroup);
      }
      CommWarp::open(params, shared.config);
      ptx::fence_barrier_init();
    }
    ptx::sync_warp();
  }

  /// The consumers prefetch the first tile's first steps into L2, which keeps memory busy while the previous kernel
  /// ends.
  TILEWEFT_DEVICE static void prefetch(const MainloopParams& mainloop, int thread) {
    const Tile tile = *tiles_of(mainloop);
    const int end_step = std::min(tile.k_begin + mainloop.prefetch.steps, tile.k_end);
    const auto share = [&](const PrefetchParams::Operand& operand, int first_row, int rows, int own) {
      constexpr int rows_at_once = consumer_warps * warp_size / 4;
      const int end_row = std::min(first_row + rows, static_cast<int>(operand.matrix.rows));
      TILEWEFT_NO_UNROLL
      for (int step = tile.k_begin + thread % 4; step < end_step && own < rows; step += 4) {
        TILEWEFT_NO_UNROLL
        for (int row = first_row + own + thread / 4 * operand.sharers; row < end_row;
             row += rows_at_once * operand.sharers)
          ptx::prefetch_line(operand.matrix.at(tile.batch, row, step * depth));
      }
    };
    share(mainloop.prefetch.a, tile.row, Config::rows, tile.column / Columns);
    share(mainloop.prefetch.b, tile.column, tile.columns, tile.row / Config::rows);
  }

  /// The producer warp: one elected thread issues the loads of every tile.
  TILEWEFT_DEVICE static void produce(const Params& params, Shared& shared, StepShare steps) {
    const MainloopParams& mainloop = params.mainloop;
    const Tiling& tiling = mainloop.schedule.tiling;
    const Sharing a = Sharing::of(tiling.across, position_of(mainloop).across, tiling.down);
    const Sharing b = Sharing::of(tiling.down, position_of(mainloop).down, 1);
    TileRange tiles = tiles_of<Tier::sm90, Config::idle_clusters>(mainloop);
    Tile tile = *tiles;
    // Makes the compiler work out the first tile before the wait, and not after it.
    for (int* field : {&tile.batch, &tile.row, &tile.column, &tile.k_begin, &tile.k_end}) *field = ptx::opaque(*field);
    ptx::wait_for_cluster();
    typename Config::Loader loader(params, shared.config);
    Cursor cursor;
    for (; tiles != TileRange::end(); ++tiles, tile = *tiles) {
      loader.wait_until_ready(tile);
      if (ptx::elect_one()) {
        if constexpr (Config::has_own_loader) {
          loader.template load<Columns>(tile, a, b, [&](int bytes, const auto& action) {
            for_each_step(shared, cursor, tile, steps, bytes, action);
          });
        } else {
          a.with_request(mainloop.a, [&]<Request A>() {
            b.with_request(mainloop.b, [&]<Request B>() { load<A, B>(mainloop, shared, cursor, tile, a, b); });
          });
        }
      }
      ptx::sync_warp();
      cursor.skip(tile.k_end - tile.k_begin);
      steps.first = (steps.first - (tile.k_end - tile.k_begin)) & (steps.loaders - 1);
    }
    if (Config::uses_pdl) {
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }
    // A block must not exit while another block may still arrive on its barriers, so wait until every stage is
    // released.
    TILEWEFT_NO_UNROLL
    for (int i = 0; i < stages && tiling.tiles_per_cluster() > 1 && (!Config::has_own_loader || steps.first == 0);
         ++i, cursor.advance())
      shared.pipeline.wait_until_empty(cursor);
  }

  /// Advances `cursor` by at most one lap, which is quicker than `Cursor::skip`.
  TILEWEFT_DEVICE static void advance(Cursor& cursor, int count) {
    if (count == 0) return;
    cursor.stage += count;
    if (cursor.stage < stages) return;
    cursor = {cursor.stage - stages, cursor.parity ^ 1};
  }

  /// For each of this warp's K steps: waits for an empty stage, tells its `full` barrier to expect `bytes`, and calls
  /// `action` to issue the loads.
  template <class Action>
  TILEWEFT_DEVICE static void for_each_step(Shared& shared, Cursor cursor, const Tile& tile, StepShare steps, int bytes,
                                            const Action& action) {
    advance(cursor, steps.first);
    if (Config::uses_pdl) ptx::wait_for_earlier_kernel();
    TILEWEFT_NO_UNROLL
    for (int step = tile.k_begin + steps.first; step < tile.k_end;
         step += steps.loaders, advance(cursor, steps.loaders)) {
      Mbarrier& full = shared.pipeline.full[cursor.stage];
      shared.pipeline.wait_until_empty(cursor);
      ptx::arrive_expecting(full, bytes);
      action(shared.ring[cursor.stage], step, full);
    }
  }

  /// Loads a tile's plain operands by TMA, from one thread. The kinds of request are template arguments: with branches
  /// on them a step would take 385 cycles, longer than a narrow tile takes to multiply.
  template <Request A, Request B>
  TILEWEFT_DEVICE static void load(const MainloopParams& mainloop, Shared& shared, Cursor cursor, const Tile& tile,
                                   const Sharing& a, const Sharing& b) {
    for_each_step(shared, cursor, tile, {0, 1},
                  (mainloop.a.loaded_rows + std::min(mainloop.b.loaded_rows, tile.columns)) * line_bytes,
                  [&](Stage& stage, int step, Mbarrier& full) {
                    stage.a.template load<A>(mainloop.a, a, tile.batch, tile.row, Config::rows, step * depth, full);
                    stage.b.template load<B>(mainloop.b, b, tile.batch, tile.column, tile.columns, step * depth, full);
                  });
  }

  /// A consumer warp: the mainloop and then the epilogue, for every tile.
  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const int group = warp / warps_per_warpgroup;
    const int first_row = group * rows_between_groups;
    typename Config::Epilogue epilogue(params, shared, warp);
    Cursor cursor;
    int count = 0;
    TileRange tiles = tiles_of<Tier::sm90, Config::idle_clusters>(params.mainloop);
    Tile next = *tiles;
    const auto during = [&](int step) {
      if constexpr (storing_steps > 0) {
        epilogue.store_held(step);
        // Work out the next tile here too, while the tensor cores are busy, so that little is left between two tiles.
        if (step == storing_steps - 1) next = *tiles;
      }
    };
    const auto compute = [&]<int Width>(const Tile& tile) {
      std::array<Accumulator<Width>, accumulator_count> accumulators{};
      if (Config::ping_pong) ptx::wait(shared.turns[group], (count / 2 + 1 - group) % 2);
      const auto issued = [&] {
        if (Config::ping_pong && ptx::elect_one()) ptx::arrive(shared.turns[1 - group]);
      };
      if constexpr (Type == DType::i8) {
        std::array<IntegerAccumulator<Width>, 1> exact{};
        multiply<Width>(exact, params.mainloop, shared, cursor, tile, first_row, during, issued);
        accumulators[0] = exact[0].as_accumulator(params.mainloop.keeps_integers);
      } else {
        multiply<Width>(accumulators, params.mainloop, shared, cursor, tile, first_row, during, issued);
      }
      // The epilogue accesses global memory, which the previous kernel may still be using.
      if (Config::uses_pdl) ptx::wait_for_earlier_kernel();
      TILEWEFT_UNROLL
      for (int i = 0; i < accumulator_count; ++i) {
        epilogue.write(accumulators[i], tile,
                       tile.row + first_row + i * group_rows + warp % warps_per_warpgroup * Hopper::warp_rows);
      }
    };
    while (tiles != TileRange::end()) {
      const Tile tile = storing_steps > 0 ? next : *tiles;
      ++tiles;
      // In ping-pong, a warpgroup skips the stages of the other warpgroup's tiles.
      if (Config::ping_pong && count % 2 != group) {
        cursor.skip(tile.k_end - tile.k_begin);
      } else if (narrowest < Columns && tile.columns < Columns) {
        compute.template operator()<narrowest>(tile);
      } else {
        compute.template operator()<Columns>(tile);
      }
      ++count;
    }
    epilogue.finish();
  }

  /// Issues one `wgmma`, for a *slice* of 32 bytes of K. A step has four.
  template <int Width, class TypedAccumulator>
  TILEWEFT_DEVICE static void multiply_slice(TypedAccumulator& accumulator, std::uint64_t a, std::uint64_t b) {
    if constexpr (Type == DType::i8) {
      ptx::wgmma_i8<Width>(accumulator.values, a, b);
    } else if constexpr (Type == DType::f32) {
      ptx::wgmma_tf32<Width>(accumulator.values, a, b);
    } else {
      ptx::wgmma<Width, Packed<Type, 1>::half, AMajor, BMajor>(accumulator.values, a, b, true);
    }
  }

  /// The mainloop. It keeps one step's `wgmma` in flight: a stage is released only after the next step has been issued,
  /// so the tensor cores never wait for a barrier. It calls `during(step)` for each of the first `storing_steps` steps,
  /// even if the tile has fewer, and `issued()` once the last step has been issued.
  template <int Width, class TypedAccumulator, class During, class Issued>
  TILEWEFT_DEVICE static void multiply(std::array<TypedAccumulator, accumulator_count>& accumulators,
                                       const MainloopParams& mainloop, Shared& shared, Cursor& cursor, const Tile& tile,
                                       int first_row, const During& during, const Issued& issued) {
    // Lane i tells block i of the cluster tile that this warp has finished reading a stage.
    const int tiles_per_cluster = mainloop.schedule.tiling.tiles_per_cluster();
    const auto release = [&, lane = ptx::lane_index(),
                          first = position_of(mainloop).split * tiles_per_cluster](int stage) {
      if (lane < tiles_per_cluster) ptx::arrive_in_block(shared.pipeline.empty[stage], first + lane);
      ptx::sync_warp();
    };
    const auto pin = [&] {
      TILEWEFT_UNROLL
      for (TypedAccumulator& accumulator : accumulators) ptx::pin(accumulator.values);
    };
    int previous = 0;
    pin();
    const auto take_step = [&](bool is_first) {
      shared.pipeline.wait_until_full(cursor);
      const Stage& stage = shared.ring[cursor.stage];
      ptx::wgmma_fence();
      TILEWEFT_UNROLL
      for (int slice = 0; slice < Hopper::depth / 16; ++slice) {
        TILEWEFT_UNROLL
        for (int i = 0; i < accumulator_count; ++i) {
          multiply_slice<Width>(accumulators[i], stage.a.descriptor(first_row + i * group_rows, slice),
                                stage.b.descriptor(0, slice));
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (!is_first) release(previous);
      previous = cursor.stage;
      cursor.advance();
    };
    TILEWEFT_UNROLL
    for (int step = 0; step < storing_steps; ++step) {
      if (tile.k_begin + step < tile.k_end) take_step(step == 0);
      during(step);
    }
    TILEWEFT_NO_UNROLL
    for (int step = tile.k_begin + storing_steps; step < tile.k_end; ++step) take_step(step == tile.k_begin);
    issued();
    ptx::wgmma_wait<0>();
    pin();
    if (tile.k_begin < tile.k_end) release(previous);
  }
};

/// Instantiates a configuration's kernels, for each of `Forms` in two types.
template <class Config, const auto& Forms, DType First = DType::f16, DType Second = DType::bf16>
KernelTable gemm_table() {
  return table_of_forms<GemmKernel, Tier::sm90, Config, Forms, First, Second>();
}

}  // namespace tileweft::detail
