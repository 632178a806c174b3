#pragma once

#include "kernels/epilogue/store.hpp"

namespace tileweft::detail {

/// A `StoreEpilogue` for a persistent grid on Hopper, which overlaps a tile's stores with the next tile's mainloop. An
/// SM takes over a microsecond to write a wide tile, during which its tensor cores would idle. So `write` only rounds
/// the accumulator to 16 bits and holds it in registers, and the mainloop calls `store_held` for one strip in each of
/// the next tile's first K steps. An output that is not 16-bit, or that TMA cannot store, is written at once.
class DeferredStoreEpilogue : StoreEpilogue<Tier::sm90> {
  static constexpr int strip_columns = line_bytes / 2;

 public:
  /// One K step for each strip of a tile. A tile of one strip is not deferred, since holding it is no quicker.
  static constexpr int storing_steps(int columns) {
    return columns > strip_columns ? ceil_div(columns, strip_columns) : 0;
  }

  using StoreEpilogue::StoreEpilogue;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const Output& output = params_.output;
    const int columns = accumulator.finish(output, params_.alpha, tile, row);
    const bool holds = storing_steps(Columns) > 0 && params_.way == Way::boxes && size_of(output.matrix.dtype) == 2;
    if (!holds && columns > 0) store(accumulator, tile, row, columns);
    held_ = {};
    if (output.matrix.dtype == DType::f16) {
      hold<Half::f16>(accumulator);
    } else {
      hold<Half::bf16>(accumulator);
    }
    corner_ = {tile.column, row, tile.batch};
    tile_columns_ = Columns;
    held_columns_ = holds ? columns : 0;
  }

  /// Stores strip `number`, a compile-time constant. Between two writes, it must be called once for each held strip.
  TILEWEFT_DEVICE void store_held(int number) {
    const int column = number * strip_columns;
    if (column >= held_columns_) return;
    Strip& strip = claim();
    const int lane = ptx::lane_index();
    TILEWEFT_UNROLL
    for (int square = 0; square < 4; ++square) put_square(strip, square, held_[4 * number + square], lane);
    send_box(strip, {corner_.inner + column, corner_.outer, corner_.batch}, column + strip_columns <= tile_columns_);
  }

  TILEWEFT_DEVICE void finish() {
    TILEWEFT_UNROLL
    for (int number = 0; number < storing_steps(wide_tiling.columns); ++number) store_held(number);
    StoreEpilogue::finish();
  }

 private:
  template <Half Type, int Columns>
  TILEWEFT_DEVICE void hold(const Accumulator<Columns>& accumulator) {
    TILEWEFT_UNROLL
    for (int square = 0; square < Columns / 16; ++square) held_[square] = accumulator.template square<Type>(square);
  }

  std::array<Fragment, wide_tiling.columns / 16> held_{};
  Coordinates corner_{};
  int tile_columns_ = 0;
  int held_columns_ = 0;
};

}  // namespace tileweft::detail
