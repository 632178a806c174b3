#pragma once

#include "kernels/tile/accumulator.hpp"

// The epilogues that store a tile to this rank's output.

namespace tileweft::detail {

/// The lane index for an epilogue's swizzled addresses. The portable tier has no registers to keep those addresses.
template <class Shape>
TILEWEFT_DEVICE int epilogue_lane() {
  return Shape::gpu.has_wgmma ? ptx::lane_index() : opaque_lane();
}

/// The standard epilogue: it applies alpha, the addends and `params.function` (such as `Activate`), rounds once, and
/// stores as `params.store` says. The values pass through two strips in shared memory, so that the warp fills one while
/// the other is stored. Each warp has its own epilogue, and waits for no other warp.
///
/// With `Params::is_bare` there is no alpha, addend or function, whose code would be most of the kernel's. With
/// `Params::is_ragged` the output has no batches, and a tile's `batch` is the row at which its stores end. Its
/// rows may also lie anywhere, at `params.row_addresses`.
template <class Shape, class KernelParams>
class StoreEpilogue {
 public:
  using Params = KernelParams;
  using Shared = std::array<StripPair, Shape::consumer_warps>;
  static constexpr int register_limit = 0;
  static constexpr int storing_steps = 0;

  TILEWEFT_DEVICE static void init(Shared& /*shared*/) {}

  TILEWEFT_DEVICE StoreEpilogue(const Params& params, auto& shared, int warp)
      : StoreEpilogue(params, shared.epilogue[warp]) {}
  TILEWEFT_DEVICE StoreEpilogue(const Params& params, StripPair& strips) : params_(params), strips_(strips) {
    if constexpr (Shape::gpu.has_tma) {
      if (store().way == Way::boxes && ptx::lane_index() == 0) ptx::prefetch_map(store().map);
    }
    ptx::sync_warp();
  }

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const int columns = compute(accumulator, tile, row);
    if (columns != 0) store_columns(accumulator, tile, row, columns);
  }

  TILEWEFT_DEVICE static void store_held(int /*step*/) {}

  /// Shared memory must outlive the stores that read it.
  TILEWEFT_DEVICE static void finish() { await_strips<0>(); }

 protected:
  using Way = StoreParams::Way;
  static constexpr bool is_bare = requires { Params::is_bare; };
  static constexpr bool is_ragged = requires { Params::is_ragged; };

  [[nodiscard]] TILEWEFT_DEVICE const StoreParams& store() const { return params_.store; }

  /// Does the epilogue's arithmetic. Returns how many columns are to be stored, which may be none.
  template <int Columns>
  TILEWEFT_DEVICE int compute(Accumulator<Columns>& accumulator, const Tile& tile, int row) const {
    if constexpr (is_bare) {
      const Matrix& matrix = store().output.matrix;
      return row < matrix.rows ? std::clamp(static_cast<int>(matrix.columns) - tile.column, 0, Columns) : 0;
    } else {
      return compute(accumulator, store().alpha, tile, row, params_.function);
    }
  }

  template <int Columns>
  TILEWEFT_DEVICE int compute(Accumulator<Columns>& accumulator, float alpha, const Tile& tile, int row,
                              const auto& function) const {
    const int columns = accumulator.finish(store().output, alpha, tile, row, function);
    if constexpr (Shape::gpu.has_tma) {
      if (store().is_in_place) ptx::fence_global_for_tma();
    }
    return columns;
  }

  /// Stores the first `columns` columns of an accumulator to which alpha and the addends have been applied.
  template <int Columns>
  TILEWEFT_DEVICE void store_columns(const Accumulator<Columns>& accumulator, const Tile& tile, int row, int columns,
                                     int lane = epilogue_lane<Shape>()) {
    accumulator.emit(
        store().output.matrix.dtype, columns, [&]() -> Strip& { return claim(); },
        [&](Strip& strip, int column, int width) { send(strip, {tile.column + column, row, tile.batch}, width); },
        lane);
  }

  /// Waits until TMA has read all but the newest `Pending` strips.
  template <int Pending>
  TILEWEFT_DEVICE static void await_strips() {
    if constexpr (Shape::gpu.has_tma) {
      if (ptx::lane_index() == 0) ptx::tma_wait_until_read<Pending>();
      ptx::sync_warp();
    }
  }

  /// Returns the other strip, once its last store has read it.
  TILEWEFT_DEVICE Strip& claim() {
    await_strips<1>();
    turn_ ^= 1;
    return strips_[turn_];
  }

  /// Copies `width` columns of a filled strip to the output at `at`.
  TILEWEFT_DEVICE void send(Strip& strip, Coordinates at, int width) const {
    const int element = size_of(store().output.matrix.dtype);
    if constexpr (Shape::gpu.has_tma) {
      if (store().way == Way::boxes) return send_box(strip, at, width * element == line_bytes);
    }
    if constexpr (is_ragged) {
      if (store().way == Way::boxes) return send_by_lanes(strip, at);
    }
    ptx::sync_warp();
    if (!Shape::gpu.has_tma && store().way == Way::boxes) {
      send_vectors(strip, at, width * element);
    } else if (element == 4) {
      send_elements<std::uint32_t>(strip, at, width);
    } else {
      send_elements<std::uint16_t>(strip, at, width);
    }
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void send_box(Strip& strip, Coordinates at, bool is_full) const {
    if constexpr (is_ragged) {
      if (rows_from(at) < Hopper::warp_rows || params_.row_addresses != nullptr) return send_by_lanes(strip, at);
      at.batch = 0;
    }
    ptx::fence_shared_for_tma();
    ptx::sync_warp();
    if (ptx::lane_index() == 0) {
      ptx::tma_store(is_full ? store().map : store().last_map, at, &strip);
      ptx::tma_commit();
    }
    ptx::sync_warp();
  }

  [[nodiscard]] TILEWEFT_DEVICE int rows_from(Coordinates at) const {
    return (is_ragged ? at.batch : static_cast<int>(store().output.matrix.rows)) - at.outer;
  }

  /// For a ragged strip, which often has only a row or two.
  TILEWEFT_DEVICE void send_by_lanes(Strip& strip, Coordinates at) const {
    constexpr int lines_at_once = warp_size / Strip::vectors_per_line;
    const Matrix& matrix = store().output.matrix;
    const int shift = matrix.dtype == DType::f32 ? 2 : 1;
    const int place = opaque_lane() % Strip::vectors_per_line;
    const int column = at.inner + (place * int{sizeof(Vector)} >> shift);
    const int rows = column < static_cast<int>(matrix.columns) ? std::min(rows_from(at), int{Hopper::warp_rows}) : 0;
    ptx::sync_warp();
    TILEWEFT_NO_UNROLL
    for (int line = opaque_lane() / Strip::vectors_per_line; line < rows; line += lines_at_once) {
      const int row = at.outer + line;
      std::byte* const to = params_.row_addresses != nullptr ? params_.row_addresses[row]
                                                             : matrix.data + (row * matrix.row_stride << shift);
      *reinterpret_cast<Vector*>(to + (std::int64_t{column} << shift)) = strip.vector(line, place);
    }
    // An empty group keeps the count that `claim` relies on.
    if constexpr (Shape::gpu.has_tma) {
      if (ptx::lane_index() == 0) ptx::tma_commit();
    }
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void send_vectors(Strip& strip, Coordinates at, int bytes) const {
    constexpr int lines_at_once = warp_size / Strip::vectors_per_line;
    const Matrix& matrix = store().output.matrix;
    const int line = epilogue_lane<Shape>() / Strip::vectors_per_line;
    const int place = epilogue_lane<Shape>() % Strip::vectors_per_line;
    const int offset = place * int{sizeof(Vector)};
    if (offset >= bytes || offset >= (matrix.columns - at.inner) * size_of(matrix.dtype)) return;
    const int rows = rows_from(at) - line;
    const std::int64_t step = lines_at_once * matrix.row_stride * size_of(matrix.dtype);
    std::byte* to = matrix.at(at.batch, at.outer + line, at.inner) + offset;
    TILEWEFT_UNROLL
    for (int row = 0; row < Hopper::warp_rows; row += lines_at_once, to += step) {
      if (row < rows) *reinterpret_cast<Vector*>(to) = strip.vector(line + row, place);
    }
  }

  template <class Element>
  TILEWEFT_DEVICE void send_elements(Strip& strip, Coordinates at, int width) const {
    const Matrix& matrix = store().output.matrix;
    const int rows = std::min(int{Hopper::warp_rows}, rows_from(at));
    const int columns = std::min(width, static_cast<int>(matrix.columns) - at.inner);
    TILEWEFT_NO_UNROLL
    for (int column = ptx::lane_index(); column < columns; column += warp_size) {
      auto* to = reinterpret_cast<Element*>(matrix.at(at.batch, at.outer, at.inner + column));
      TILEWEFT_NO_UNROLL
      for (int row = 0; row < rows; ++row, to += matrix.row_stride) *to = strip.template element<Element>(row, column);
    }
  }

  const Params& params_;
  StripPair& strips_;
  int turn_ = 0;
};

/// A `StoreEpilogue` that can also store a column-major output. With few tokens, they should lie along the tile's
/// narrow side, which transposes the output.
template <class Shape, class Params>
struct AnyOrderStoreEpilogue : StoreEpilogue<Shape, Params> {
  using StoreEpilogue<Shape, Params>::StoreEpilogue;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const int columns = this->compute(accumulator, tile, row);
    if (columns == 0) return;
    const Matrix& matrix = this->store().output.matrix;
    if constexpr (Shape::gpu.has_tma) {
      if (this->store().way == StoreParams::Way::turned) {
        const Coordinates at{tile.column, row, tile.batch};
        return matrix.dtype == DType::bf16 ? store_turned<Half::bf16>(accumulator, at)
                                           : store_turned<Half::f16>(accumulator, at);
      }
    }
    if (this->store().way != StoreParams::Way::sideways)
      return this->store_columns(accumulator, tile, row, columns, opaque_lane());
    if constexpr (Columns <= 64) {
      accumulator.store(matrix, tile.batch, row, tile.column, columns);
    } else {  // Straight from so wide an accumulator, the addresses would not fit in registers.
      const auto send = [&](Strip& strip, int column, int width) {
        const Coordinates at{tile.column + column, row, tile.batch};
        size_of(matrix.dtype) == 4 ? send_down<std::uint32_t>(strip, at, width)
                                   : send_down<std::uint16_t>(strip, at, width);
      };
      accumulator.emit(matrix.dtype, columns, [&]() -> Strip& { return this->strips_[0]; }, send, opaque_lane());
    }
  }

 private:
  /// Stores a strip element by element, with neighbouring lanes down a column.
  template <class Element>
  TILEWEFT_DEVICE void send_down(Strip& strip, Coordinates at, int width) const {
    const Matrix& matrix = this->store().output.matrix;
    const int row = opaque_lane() % Hopper::warp_rows;
    const int columns = at.outer + row < matrix.rows ? std::min(width, static_cast<int>(matrix.columns) - at.inner) : 0;
    ptx::sync_warp();
    TILEWEFT_NO_UNROLL
    for (int column = opaque_lane() / Hopper::warp_rows; column < columns; column += 2) {
      *reinterpret_cast<Element*>(matrix.at(at.batch, at.outer + row, at.inner + column)) =
          strip.template element<Element>(row, column);
    }
    ptx::sync_warp();
  }

  /// Transposes through the strips, which gives each lane four adjacent rows of a column. Four lanes store a sector.
  template <Half Type, int Columns>
  TILEWEFT_DEVICE void store_turned(const Accumulator<Columns>& accumulator, Coordinates at) const {
    using FourRows = Packed<DType::bf16, 4>;
    const Matrix& matrix = this->store().output.matrix;
    const int lane = opaque_lane();
    const int line = lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
    const int row = at.outer + lane % 4 * 4;
    const int columns = row < matrix.rows ? static_cast<int>(matrix.columns) - at.inner - lane / 4 : 0;
    const std::int64_t eight_columns = 2 * matrix.column_stride;
    auto* to = reinterpret_cast<FourRows*>(matrix.data) +
               (at.batch * matrix.batch_stride + row + (at.inner + lane / 4) * matrix.column_stride) / 4;
    TILEWEFT_UNROLL
    for (int first = 0; first < Columns / 16; first += 4) {
      Strip& strip = this->strips_[first / 4 % 2];
      const int squares = std::min(Columns / 16 - first, 4);
      TILEWEFT_UNROLL
      for (int i = 0; i < squares; ++i) put_square(strip, i, accumulator.template square<Type>(first + i), lane);
      ptx::sync_warp();
      TILEWEFT_UNROLL
      for (int i = 0; i < squares; ++i, to += 2 * eight_columns) {
        const Fragment words = ptx::load_transposed_matrices(strip.vector(line, 2 * i + lane / 16));
        if (16 * (first + i) < columns) to[0] = {{words[0], words[1]}};
        if (16 * (first + i) + 8 < columns) to[eight_columns] = {{words[2], words[3]}};
      }
      ptx::sync_warp();
    }
  }
};

/// A `StoreEpilogue` for a persistent grid on Hopper, which overlaps a tile's stores with the next tile's mainloop. An
/// SM takes over a microsecond to write a wide tile, during which its tensor cores would idle. So `write` only rounds
/// the accumulator to 16 bits and holds it in registers, and the mainloop calls `store_held` for one strip in each of
/// the next tile's first K steps. An output that is not 16-bit, or that TMA cannot store, is written at once.
template <class Shape, class Params>
class DeferredStoreEpilogue : public StoreEpilogue<Shape, Params> {
  static constexpr int strip_columns = line_bytes / 2;
  static constexpr int strips = ceil_div(Shape::columns, strip_columns);

 public:
  /// One K step for each strip. A tile of one strip is not deferred, since holding it is no quicker.
  static constexpr int storing_steps = strips > 1 ? strips : 0;

  using StoreEpilogue<Shape, Params>::StoreEpilogue;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const DType dtype = this->store().output.matrix.dtype;
    const int columns = this->compute(accumulator, tile, row);
    const bool holds = storing_steps > 0 && this->store().way == StoreParams::Way::boxes &&
                       (this->is_bare ? dtype == Shape::type : size_of(dtype) == 2);
    if (!holds && columns > 0) this->store_columns(accumulator, tile, row, columns);
    hold(accumulator, this->is_bare ? Shape::type : dtype, tile, row);
    held_columns_ = holds ? columns : 0;
  }

  /// Stores strip `number`, a compile-time constant. Between two writes, it must be called once for each held strip.
  TILEWEFT_DEVICE void store_held(int number) {
    const int column = number * strip_columns;
    if (column >= held_columns_) return;
    Strip& strip = this->claim();
    const int lane = ptx::lane_index();
    TILEWEFT_UNROLL
    for (int square = 0; square < 4; ++square) put_square(strip, square, held_[4 * number + square], lane);
    this->send_box(strip, {corner_.inner + column, corner_.outer, corner_.batch},
                   column + strip_columns <= tile_columns_);
  }

  TILEWEFT_DEVICE void finish() {
    TILEWEFT_UNROLL
    for (int number = 0; number < storing_steps; ++number) store_held(number);
    StoreEpilogue<Shape, Params>::finish();
  }

 protected:
  /// As `write`, for an output of the operands' type that is known to be stored in boxes.
  template <int Columns>
  TILEWEFT_DEVICE void write_in_boxes(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    held_columns_ = this->compute(accumulator, tile, row);
    hold(accumulator, Shape::type, tile, row);
  }

  /// Waits until the warp's TMA stores have reached global memory.
  TILEWEFT_DEVICE static void await_stores() {
    if (ptx::lane_index() == 0) ptx::tma_wait_until_stored();
  }

  /// Stores what is held, and waits for that.
  TILEWEFT_DEVICE void flush() {
    finish();
    held_columns_ = 0;
    await_stores();
  }

 private:
  template <int Columns>
  TILEWEFT_DEVICE void hold(const Accumulator<Columns>& accumulator, DType dtype, const Tile& tile, int row) {
    held_ = {};
    if (dtype == DType::f16) {
      round<Half::f16>(accumulator);
    } else {
      round<Half::bf16>(accumulator);
    }
    corner_ = {tile.column, row, tile.batch};
    tile_columns_ = Columns;
  }

  template <Half Type, int Columns>
  TILEWEFT_DEVICE void round(const Accumulator<Columns>& accumulator) {
    TILEWEFT_UNROLL
    for (int square = 0; square < Columns / 16; ++square) held_[square] = accumulator.template square<Type>(square);
  }

  std::array<Fragment, 4 * strips> held_{};
  Coordinates corner_{};
  int tile_columns_ = 0;
  int held_columns_ = 0;
};

}  // namespace tileweft::detail
