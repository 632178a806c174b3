#pragma once

#include "distributed/common/stopwatch.hpp"
#include "distributed/gemm/scatter/targets.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"

namespace tileweft::detail::distributed {

/// The handshake between a block's consumer warps and the warp that reports their tiles.
struct Handover {
  Mbarrier has_answered;  ///< The block has answered the roll call.
  Mbarrier may_write;     ///< The previous tile has been reported.
  Mbarrier written;       ///< Every consumer warp has stored its part of the tile.
  /// False if the world had failed at the start of the call. No tile is then stored or reported.
  bool may_send;
};

/// Stores a warp's accumulator where its transfer starts, through the warp's staging buffers in shared memory
/// (`Strip`).
///
/// On Hopper, a 16-bit result is stored during the first K steps of the next tile, as in `DeferredStoreEpilogue`. Half
/// of it waits in registers and half in the strips, because the communication warps need the other registers. Each step
/// makes only one pass (see `ScatterTargets`): with a whole strip in each step, the tensor cores would idle for 2,000
/// cycles a tile.
template <class Shape>
class ScatterEpilogue {
  static constexpr int strip_columns = line_bytes / 2;
  static constexpr int strips = wide_tiling.columns / strip_columns;
  static constexpr int buffers = std::tuple_size_v<StripPair>;
  static constexpr int passes = ScatterTargets::passes;
  static constexpr bool defers = Shape::gpu.has_wgmma;

 public:
  using Params = ScatterParams;
  using Shared = std::array<StripPair, Shape::consumer_warps>;
  static constexpr int register_limit = 0;
  /// The K steps over which a tile is stored. The first step only computes the target addresses.
  static constexpr int storing_steps = defers ? 1 + strips * passes : 0;

  TILEWEFT_DEVICE static void init(Shared& /*shared*/) {}

  TILEWEFT_DEVICE ScatterEpilogue(const ScatterParams& params, auto& shared, int warp)
      : params_(params),
        handover_(shared.comm),
        strips_(shared.epilogue[warp]),
        stopwatch_(params.protocol.transfer.trace) {}

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    if (row == tile.row) stopwatch_.lap(comm::Activity::compute, row, tile.column);
    columns_ = accumulator.finish(params_.term, params_.alpha, tile, row);
    corner_ = {tile.column, row, tile.batch};
    // These assignments tell the compiler that the previous tile's registers are free.
    held_ = {};
    targets_ = {};
    const DType dtype = params_.term.matrix.dtype;
    if (!defers || size_of(dtype) > 2) {
      send(accumulator, defers ? DType::f32 : dtype);
    } else if (dtype == DType::f16) {
      hold<Half::f16>(accumulator);
    } else {
      hold<Half::bf16>(accumulator);
    }
    const bool keeps = params_.destination == ScatterParams::Destination::keeps;
    if (row == tile.row) stopwatch_.lap(keeps ? comm::Activity::store : comm::Activity::send, row, tile.column);
  }

  /// Stores a part of the held tile. Between two calls of `write`, it must be called for each step in order. `step`
  /// must be a compile-time constant.
  TILEWEFT_DEVICE void store_held(int step) {
    if (!is_holding_) return;
    if (step == 0) return begin(2);
    const int number = (step - 1) / passes;
    const int pass = (step - 1) % passes;
    Strip& strip = strips_[number % buffers];
    store<1>(strip, pass, number * strip_columns, 2);
    if (pass < passes - 1) return;
    TILEWEFT_UNROLL
    for (int square = 0; square < 4 && number + buffers < strips; ++square)
      put_square(strip, square, held_[4 * number + square], opaque_lane());
    if (number == strips - 1) hand_over();
  }

  TILEWEFT_DEVICE void finish() {
    TILEWEFT_UNROLL
    for (int step = 0; step < storing_steps; ++step) store_held(step);
  }

 private:
  TILEWEFT_DEVICE void begin(int element_bytes) {
    ptx::wait(handover_.may_write, parity_);
    parity_ ^= 1;
    targets_ = {params_, corner_, handover_.may_send ? columns_ : 0, element_bytes};
  }

  template <int Count>
  TILEWEFT_DEVICE void store(Strip& strip, int first_pass, int column, int element_bytes) const {
    ptx::sync_warp();
    targets_.store<Count>(params_, strip, first_pass, column, element_bytes);
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void hand_over() {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::arrive(handover_.written);
    ptx::sync_warp();
    is_holding_ = false;
  }

  template <Half Type, int Columns>
  TILEWEFT_DEVICE void hold(const Accumulator<Columns>& accumulator) {
    is_holding_ = true;
    TILEWEFT_UNROLL
    for (int square = 0; square < Columns / 16; ++square) {
      const Fragment fragment = accumulator.template square<Type>(square);
      if (square < 4 * buffers) {
        put_square(strips_[square / 4], square % 4, fragment, opaque_lane());
      } else {
        held_[square - 4 * buffers] = fragment;
      }
    }
  }

  /// Stores the whole accumulator now, rather than during the next tile.
  template <int Columns>
  TILEWEFT_DEVICE void send(const Accumulator<Columns>& accumulator, DType dtype) {
    begin(size_of(dtype));
    accumulator.emit(
        dtype, columns_, [&]() -> Strip& { return strips_[0]; },
        [&](Strip& strip, int column, int /*width*/) { store<passes>(strip, 0, column, size_of(dtype)); },
        opaque_lane());
    hand_over();
  }

  const ScatterParams& params_;
  Handover& handover_;
  StripPair& strips_;
  Stopwatch stopwatch_;
  int parity_ = 0;

  // The warp's part of the tile that is being stored.
  bool is_holding_ = false;
  Coordinates corner_{};
  int columns_ = 0;
  ScatterTargets targets_;
  std::array<Fragment, 4 * (strips - buffers)> held_{};
};

}  // namespace tileweft::detail::distributed
