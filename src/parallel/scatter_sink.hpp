#pragma once

#include "kernels/slab.hpp"
#include "parallel/scatter_params.hpp"
#include "parallel/stopwatch.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/reduce.hpp"

namespace tileweft::detail {

/// Between a block's consumers and the warp that reports their tiles.
struct Handover {
  Mbarrier may_write;  ///< The last tile has been reported.
  Mbarrier written;    ///< Every consumer has stored its part of a tile.
  bool may_send;
};

/// Stores a warp's slabs in this rank's term, or in other ranks' heaps. The stores are ordinary ones, because a slab's
/// rows may have several owners, and a link takes them from any GPU.
///
/// On Hopper, a 16-bit slab leaves during the next tile's first steps, as with a `HoldingSink`. The couriers need the
/// registers that half of it would take, so that half waits in the strips.
template <Tier T>
class ScatterSink {
  using Epilogue = ScatterParams::Epilogue;
  static constexpr int strip_columns = line_bytes / 2;
  static constexpr int strips = wide_tiling.columns / strip_columns;
  static constexpr int buffers = std::tuple_size_v<StripPair>;

 public:
  static constexpr int strips_held(int /*columns*/) { return strips; }

  template <class LoopShared>
  TILEWEFT_DEVICE ScatterSink(const ScatterParams& params, LoopShared& shared, int warp)
      : params_(params),
        handover_(shared.pattern),
        strips_(shared.strips[warp]),
        stopwatch_(params.route.relay.trace) {}

  template <int Columns>
  TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
    if (row == tile.row) stopwatch_.lap(Activity::compute, row, tile.column);
    columns_ = slab.finish(params_.term, params_.alpha, tile, row);
    corner_ = {tile.column, row, tile.batch};
    held_ = {};
    const DType dtype = params_.term.matrix.dtype;
    if (T != Tier::sm90 || size_of(dtype) > 2) {
      send(slab);
    } else if (dtype == DType::f16) {
      hold<Half::f16>(slab);
    } else {
      hold<Half::bf16>(slab);
    }
    if (row == tile.row)
      stopwatch_.lap(params_.epilogue == Epilogue::keeps ? Activity::store : Activity::send, row, tile.column);
  }

  /// Between two writes, it must be called for each strip in turn. `number` must be known when compiling.
  TILEWEFT_DEVICE void store_held(int number) {
    if (columns_ == nothing) return;
    if (number == 0) await_turn();
    Strip& strip = strips_[number % buffers];
    store(strip, number * strip_columns, 2);
    if (number + buffers < strips) {
      ptx::sync_warp();
      TILEWEFT_UNROLL
      for (int square = 0; square < 4; ++square) put_square(strip, square, held_[4 * number + square], lane());
    }
    if (number == strips - 1) hand_over();
  }

  TILEWEFT_DEVICE void finish() {
    TILEWEFT_UNROLL
    for (int number = 0; number < strips && T == Tier::sm90; ++number) store_held(number);
  }

 private:
  static constexpr int nothing = -1;
  static constexpr int vectors = Strip::vectors_per_line;
  static constexpr int lines_at_once = warp_size / vectors;

  /// Opaque, or the compiler would keep a dozen swizzled addresses in registers through the whole loop.
  TILEWEFT_DEVICE static int lane() { return ptx::opaque(ptx::lane_index()) & (warp_size - 1); }

  TILEWEFT_DEVICE void await_turn() {
    ptx::wait(handover_.may_write, parity_);
    parity_ ^= 1;
    if (!handover_.may_send) columns_ = 0;
  }

  TILEWEFT_DEVICE void hand_over() {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::arrive(handover_.written);
    ptx::sync_warp();
    columns_ = nothing;
  }

  template <Half Type, int Columns>
  TILEWEFT_DEVICE void hold(const Slab<Columns>& slab) {
    TILEWEFT_UNROLL
    for (int square = 0; square < Columns / 16; ++square) {
      const Fragment fragment = slab.template square<Type>(square);
      if (square < 4 * buffers) {
        put_square(strips_[square / 4], square % 4, fragment, lane());
      } else {
        held_[square - 4 * buffers] = fragment;
      }
    }
  }

  template <int Columns>
  TILEWEFT_DEVICE void send(const Slab<Columns>& slab) {
    const DType dtype = params_.term.matrix.dtype;
    await_turn();
    int turn = 0;
    // Every lane has read a strip before any passes the next strip's sync, so two strips need no other.
    slab.emit(
        T == Tier::sm90 ? DType::f32 : dtype, columns_, [&]() -> Strip& { return strips_[turn ^= 1]; },
        [&](Strip& strip, int column, int /*width*/) { store(strip, column, size_of(dtype)); }, lane());
    hand_over();
  }

  /// A strip that starts at that column of the slab.
  TILEWEFT_DEVICE void store(Strip& strip, int column, int element_bytes) const {
    ptx::sync_warp();
    const int own = lane();
    column += own % vectors * int{sizeof(Vector)} / element_bytes;
    const int lines = column < columns_ ? std::min(params_.route.rows - corner_.outer, int{Hopper::warp_rows}) : 0;
    TILEWEFT_NO_UNROLL
    for (int line = own / vectors; line < lines; line += lines_at_once)
      deliver(target(corner_.outer + line, corner_.inner + column), strip.vector(line, own % vectors));
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void deliver(std::byte* place, Vector value) const {
    const WorldHandle& world = params_.route.relay.call.world;
    if (params_.epilogue < Epilogue::pushes_to_all) {
      *reinterpret_cast<Vector*>(place) = value;
      return;
    }
    TILEWEFT_NO_UNROLL
    for (int turn = world.rank; turn < world.rank + world.size; ++turn) {
      std::byte* const heap = params_.route.relay.heap_of(turn < world.size ? turn : turn - world.size);
      Vector& to = *reinterpret_cast<Vector*>(place + (heap - world.own.heap));
      if (params_.epilogue == Epilogue::pushes_to_all) {
        to = value;
      } else if (params_.loop.keeps_integers) {
        ptx::add_integers(to, value);
      } else {
        ptx::add_floats(to, value);
      }
    }
  }

  /// An element's place in this rank's term, or in its owner's heap.
  [[nodiscard]] TILEWEFT_DEVICE std::byte* target(int row, int column) const {
    const Delivery& route = params_.route;
    const Matrix& term = params_.term.matrix;
    if (params_.epilogue != Epilogue::pushes_to_owners) return term.at(corner_.batch, row, column);
    const int owner = route.split.owner(row);
    return term.at(corner_.batch, row - route.split.begin(owner), column) +
           (route.relay.heap_of(owner) - route.relay.call.world.own.heap);
  }

  const ScatterParams& params_;
  Handover& handover_;
  StripPair& strips_;
  Stopwatch stopwatch_;
  int parity_ = 0;
  Coordinates corner_{};
  int columns_ = nothing;  ///< Of the slab that is on its way.
  std::array<Fragment, 4 * (strips - buffers)> held_{};
};

}  // namespace tileweft::detail
