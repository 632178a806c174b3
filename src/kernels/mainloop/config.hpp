#pragma once

#include "kernels/describe.hpp"
#include "kernels/tile/accumulator.hpp"

// The kernel configuration, and the helpers that the GEMM kernels of all tiers share.

namespace tileweft::detail {

/// The default kernel configuration: a GEMM that needs nothing from another rank. Each `Config` derives from it,
/// overrides what differs, and adds:
///
///     name       the prefix of its kernels' names
///     Params     the kernel's parameters, with a `MainloopParams mainloop`
///     Shared     its own state in shared memory
///     Epilogue   what becomes of the accumulators
///
/// Every consumer warp constructs an `Epilogue(params, shared, warp)`, where `shared` is all of the kernel's shared
/// memory. It calls `write(accumulator, tile, row)` for each finished accumulator, and `finish()` after its last tile.
struct LocalConfig {
  /// Decides when a tile's operands may be loaded. All lanes of the producer warp call `wait_until_ready` together.
  struct Loader {
    template <class Params, class State>
    TILEWEFT_DEVICE Loader(const Params& /*params*/, State& /*shared*/) {}
    TILEWEFT_DEVICE void wait_until_ready(const Tile& /*tile*/) {}
  };

  /// The work of the communication warps, which move data between blocks or ranks. One thread of each block calls
  /// `open` first. The communication warps call `run`, the consumers call `assist` once they have no more tiles, and
  /// every thread ends with `close`. On the portable tier every warp calls `assist`, so that one copy of the code can
  /// serve both kinds of warp.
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

  /// Whether `Loader` issues the loads itself, as it must for operands that are not plain matrices. The first
  /// `params.loaders` warps (1 or 4) then take K steps round-robin. One thread of each calls `Loader::load(tile, a, b,
  /// for_each_step)`, and `for_each_step(bytes, action)` calls `action(stage, step, barrier)` as each stage becomes
  /// empty. The consumers first call `Loader::prefetch(params, thread)`. On the portable tier, every consumer loads
  /// through `Loader::step_loader(tile, copier)` instead.
  static constexpr bool has_own_loader = false;
  /// Whether the epilogue needs the kernel's `strips`, its staging buffers in shared memory.
  static constexpr bool has_strips = true;
  static constexpr bool has_comm_warps = false;
  /// Whether the grid may have more clusters than the schedule. The extra clusters have no tiles, and only `assist`.
  static constexpr bool idle_clusters = false;

  // The rest is for Hopper alone.

  /// Rows of a tile. A tile of 64 needs only one consumer warpgroup, and leaves room for more stages.
  static constexpr int rows = Hopper::rows;
  /// Shared memory in which the epilogue receives accumulators from other blocks of the cluster.
  template <int Columns>
  using Inbox = std::array<Vector, 0>;
  /// Whether the kernel handles `Schedule::halved_tiles`. It matters only for tiles of 256 columns.
  static constexpr bool halves = true;
  /// Whether the kernel supports programmatic dependent launch (PDL): it may start before the previous kernel has
  /// ended, and lets the next kernel start early.
  static constexpr bool uses_pdl = false;
  /// Whether the two consumer warpgroups take alternate tiles, so that one multiplies while the other runs its
  /// epilogue.
  static constexpr bool ping_pong = false;
  /// Registers per thread. The counts of the producer warpgroup and the two consumer warpgroups must total at most 504.
  static constexpr int producer_registers = 40;
  static constexpr int consumer_registers = 232;
  /// Whether to use fewer registers where the tile allows, so that a small kernel can be resident on the same SM.
  static constexpr bool leaves_room = false;
};

/// The index of this block's cluster. Older tiers have no clusters, so one block or two neighbours stand in for one.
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

/// The tile scheduler of this block, which is a range of its tiles.
template <Tier T = Tier::sm90, bool MayBeIdle = false>
TILEWEFT_DEVICE TileRange tiles_of(const MainloopParams& mainloop) {
  const TileRange tiles(mainloop.schedule, cluster_of<T>(mainloop), position_of<T>(mainloop));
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
