#pragma once

#include "kernels/epilogue/lane.hpp"
#include "kernels/tile/accumulator.hpp"

namespace tileweft::detail {

/// The standard epilogue: it scales by alpha, adds the addends (beta * c and the bias), rounds once, and stores to this
/// rank's output. The values pass through two strips in shared memory, so that the warp fills one while the other is
/// stored. Each warp has its own epilogue, and waits for no other warp.
template <Tier T>
class StoreEpilogue {
 public:
  TILEWEFT_DEVICE StoreEpilogue(const StoreParams& params, StripPair& strips) : params_(params), strips_(strips) {
    if constexpr (has_tma) {
      if (params.way == Way::boxes && ptx::lane_index() == 0) ptx::prefetch_map(params.map);
    }
    ptx::sync_warp();
  }

  /// `row` is the accumulator's first row in the output. If `spoiled`, NaN is stored instead. A column-major output is
  /// supported only with `MayBeSideways`.
  template <bool MayBeSideways = false, int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row, bool spoiled = false) {
    const Output& output = params_.output;
    const int columns = accumulator.finish(output, spoiled ? not_a_number : params_.alpha, tile, row);
    if (columns == 0) return;
    if (MayBeSideways && params_.way == Way::sideways)
      return accumulator.store(output.matrix, tile.batch, row, tile.column, columns);
    store(accumulator, tile, row, columns);
  }

  /// Shared memory must outlive the stores that read it.
  TILEWEFT_DEVICE static void finish() { await_strips<0>(); }

 protected:
  using Way = StoreParams::Way;
  static constexpr bool has_tma = T == Tier::sm90;

  /// Stores the first `columns` columns of an accumulator to which alpha and the addends have been applied.
  template <int Columns>
  TILEWEFT_DEVICE void store(const Accumulator<Columns>& accumulator, const Tile& tile, int row, int columns) {
    accumulator.emit(
        params_.output.matrix.dtype, columns, [&]() -> Strip& { return claim(); },
        [&](Strip& strip, int column, int width) { send(strip, {tile.column + column, row, tile.batch}, width); },
        epilogue_lane<T>());
  }

  /// Waits until TMA has read all but the newest `Pending` strips.
  template <int Pending>
  TILEWEFT_DEVICE static void await_strips() {
    if constexpr (has_tma) {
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
    const int element = size_of(params_.output.matrix.dtype);
    if constexpr (has_tma) {
      if (params_.way == Way::boxes) return send_box(strip, at, width * element == line_bytes);
    }
    ptx::sync_warp();
    if (!has_tma && params_.way == Way::boxes) {
      send_vectors(strip, at, width * element);
    } else if (element == 4) {
      send_elements<std::uint32_t>(strip, at, width);
    } else {
      send_elements<std::uint16_t>(strip, at, width);
    }
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void send_box(Strip& strip, Coordinates at, bool is_full) const {
    ptx::fence_shared_for_tma();
    ptx::sync_warp();
    if (ptx::lane_index() == 0) {
      ptx::tma_store(is_full ? params_.map : params_.last_map, at, &strip);
      ptx::tma_commit();
    }
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void send_vectors(Strip& strip, Coordinates at, int bytes) const {
    constexpr int lines_at_once = warp_size / Strip::vectors_per_line;
    const Matrix& matrix = params_.output.matrix;
    const int line = epilogue_lane<T>() / Strip::vectors_per_line;
    const int place = epilogue_lane<T>() % Strip::vectors_per_line;
    const int offset = place * int{sizeof(Vector)};
    if (offset >= bytes || offset >= (matrix.columns - at.inner) * size_of(matrix.dtype)) return;
    const int rows = static_cast<int>(matrix.rows) - at.outer - line;
    const std::int64_t step = lines_at_once * matrix.row_stride * size_of(matrix.dtype);
    std::byte* to = matrix.at(at.batch, at.outer + line, at.inner) + offset;
    TILEWEFT_UNROLL
    for (int row = 0; row < Hopper::warp_rows; row += lines_at_once, to += step) {
      if (row < rows) *reinterpret_cast<Vector*>(to) = strip.vector(line + row, place);
    }
  }

  template <class Element>
  TILEWEFT_DEVICE void send_elements(Strip& strip, Coordinates at, int width) const {
    const Matrix& matrix = params_.output.matrix;
    const int rows = std::min(int{Hopper::warp_rows}, static_cast<int>(matrix.rows) - at.outer);
    const int columns = std::min(width, static_cast<int>(matrix.columns) - at.inner);
    TILEWEFT_NO_UNROLL
    for (int column = ptx::lane_index(); column < columns; column += warp_size) {
      auto* to = reinterpret_cast<Element*>(matrix.at(at.batch, at.outer, at.inner + column));
      TILEWEFT_NO_UNROLL
      for (int row = 0; row < rows; ++row, to += matrix.row_stride) *to = strip.element<Element>(row, column);
    }
  }

  const StoreParams& params_;
  StripPair& strips_;
  int turn_ = 0;
};

}  // namespace tileweft::detail
