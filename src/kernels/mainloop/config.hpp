#pragma once

#include "kernels/describe.hpp"
#include "kernels/tile/accumulator.hpp"

// What the GEMM loops of all tiers share.

namespace tileweft::detail {

/// The policies of a GEMM that needs nothing from another rank. A pattern derives from this, replaces those that
/// differ, and adds its `Params` (with a `mainloop`), its `Shared` and its `Epilogue`.
struct LocalConfig {
  /// Says when a tile's operands may be loaded. The loading warp calls it, warp-wide.
  struct Loader {
    template <class Params, class State>
    TILEWEFT_DEVICE Loader(const Params& /*params*/, State& /*shared*/) {}
    TILEWEFT_DEVICE void wait_until_ready(const Tile& /*tile*/) {}
  };

  /// Moves data between blocks or ranks. One thread of each block calls `open` before all else; the spare warps call
  /// `run`; the consumers call `assist` once they have no more tiles; and every thread ends with `close`. On the
  /// portable tier every warp calls `assist`, so that one copy of the code can serve for both.
  struct CommWarp {
    template <class Params, class State>
    TILEWEFT_DEVICE static void open(const Params& /*params*/, State& /*shared*/) {}
    template <class Params, class State>
    TILEWEFT_DEVICE static void run(const Params& /*params*/, State& /*shared*/, int /*warp*/) {}
    template <class Params, class State>
    TILEWEFT_DEVICE static void assist(const Params& /*params*/, State& /*shared*/) {}
    template <class Params>
    TILEWEFT_DEVICE static void close(const Params& /*params*/) {}
  };

  /// Whether the operands are other than matrices. The first `params.loaders` warps, 1 or 4, then take steps in
  /// turn. One thread of each calls `Loader::load(tile, a, b, for_each_step)`, and `for_each_step(bytes, action)` calls
  /// `action(stage, step, barrier)` as stages fall empty. The consumers first call `Loader::prefetch(params, thread)`.
  /// On the portable tier, every consumer takes a `Loader::step_loader(tile, copier)` instead.
  static constexpr bool has_own_loader = false;
  /// Whether the sink uses the loop's `strips`.
  static constexpr bool has_strips = true;
  static constexpr bool has_comm_warps = false;
  /// Whether the grid may have more clusters than the schedule. Those have no tiles, so they only `assist`.
  static constexpr bool idle_clusters = false;

  // The rest is for Hopper alone.

  /// Of a tile. With 64, there is one warpgroup of consumers and room for more stages.
  static constexpr int rows = Hopper::rows;
  /// Shared memory for what other blocks send to the sink.
  template <int Columns>
  using Inbox = std::array<Vector, 0>;
  /// Whether the schedule may have halved cells, when tiles are 256 wide.
  static constexpr bool halves = true;
  /// Whether the kernel may be launched as a dependent, and lets its own start early.
  static constexpr bool overlaps = false;
  /// Whether each warpgroup computes whole tiles, in turn, so that one multiplies while the other is in its sink.
  static constexpr bool ping_pong = false;
  /// Registers a thread. The loader's warpgroup and the two consumers' must come to 504 or less.
  static constexpr int producer_registers = 40;
  static constexpr int consumer_registers = 232;
  /// Whether to do with fewer where the tile allows, so that a small kernel can wait on the same SM.
  static constexpr bool leaves_room = false;
};

/// Below Hopper there are no clusters. A cell there is one tile or two, in neighbouring blocks.
template <Tier T>
TILEWEFT_DEVICE int cluster_of(const MainloopParams& mainloop) {
  if constexpr (T == Tier::sm90) {
    return ptx::cluster_index();
  } else {
    return ptx::block_index() >> (mainloop.schedule.tiling.down >> 1);
  }
}

template <Tier T = Tier::sm90>
TILEWEFT_DEVICE ClusterPosition position_of(const MainloopParams& mainloop) {
  if constexpr (T == Tier::sm90) {
    return {mainloop.schedule.tiling, ptx::block_in_cluster()};
  } else {
    return {mainloop.schedule.tiling, ptx::block_index() & (mainloop.schedule.tiling.down - 1)};
  }
}

/// This block's tiles.
template <Tier T = Tier::sm90, bool MayBeIdle = false>
TILEWEFT_DEVICE Scheduler tiles_of(const MainloopParams& mainloop) {
  const Scheduler tiles(mainloop.schedule, cluster_of<T>(mainloop), position_of<T>(mainloop));
  return MayBeIdle && cluster_of<T>(mainloop) >= mainloop.schedule.clusters ? tiles.idle() : tiles;
}

template <template <class, int, DType, Major, Major> class Loop, Tier T, class Config, TileForm Form, DType Type>
Kernel describe_gemm() {
  return describe<Loop<Config, Form.columns, Type, Form.a, Form.b>>(kernel_name(Config::name, T, Type, Form), {T});
}

template <template <class, int, DType, Major, Major> class Loop, Tier T, class Config, const auto& Forms, DType First,
          DType Second>
KernelTable table_of_forms() {
  return []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe_gemm<Loop, T, Config, Forms[I], First>()...,
                       describe_gemm<Loop, T, Config, Forms[I], Second>()...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail
