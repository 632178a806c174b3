#pragma once

#include <array>
#include <numeric>

#include "kernels/tile/elements.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {

/// A *strip* is a warp's staging buffer between registers and global memory: 128 bytes of each of an accumulator's 16
/// rows, so 64 columns of a 16-bit output or 32 of a 32-bit one.
using Strip = SwizzledLines<Hopper::warp_rows>;

/// The lane index, hidden from the compiler. It would otherwise hoist a dozen swizzled addresses out of the loop over
/// tiles, and keep them in registers throughout the mainloop.
TILEWEFT_DEVICE int opaque_lane() { return ptx::opaque(ptx::lane_index()) & (warp_size - 1); }

/// Warp-wide: writes the `number`th *square* (16 x 16 elements) of a 16-bit strip.
TILEWEFT_DEVICE void put_square(Strip& strip, int number, const Fragment& square, int lane) {
  ptx::store_matrices(strip.vector(lane % 16, number * 2 + lane / 16), square);
}

/// The 16 rows of a tile that one warp accumulates in registers, in the layout of `wgmma` and `mma`. Of every 8
/// columns, lane l holds columns 2 * (l%4) and the next, in row l/4 and then in row l/4 + 8. Every method is warp-wide.
template <int Columns>
struct Accumulator {
  std::array<float, Columns / 2> values;

  /// Does the epilogue's arithmetic on this accumulator, which covers `tile`'s columns from row `row` of the output.
  /// The last step is `function(values, place_of)`, where `place_of(i)` is the (column, row, batch) of `values[i]`.
  /// Returns how many columns are to be stored, which may be none.
  template <class Function = NoActivation>
  TILEWEFT_DEVICE int finish(const Output& output, float alpha, const Tile& tile, int row,
                             const Function& function = {}) {
    const int columns = std::min(Columns, static_cast<int>(output.matrix.columns) - tile.column);
    if (row >= output.matrix.rows || columns <= 0) return 0;
    const auto place_of = [&](int i) {
      const int lane = ptx::lane_index();
      return Coordinates{tile.column + i / 4 * 8 + lane % 4 * 2 + i % 2, row + i / 2 % 2 * 8 + lane / 4, tile.batch};
    };
    const auto read_any = [&](const Addend& addend, const auto& add) {
      read(addend, {tile.column, row, tile.batch}, columns, add);
    };
    apply_epilogue(values, alpha, output, read_any, function, place_of);
    return columns;
  }

  /// The `number`th 16 columns, rounded to 16 bits.
  template <Half Type>
  [[nodiscard]] TILEWEFT_DEVICE Fragment square(int number) const {
    const auto pair = [&](int i) {
      return ptx::pack<Type>(values[8 * number + 2 * i], values[8 * number + 2 * i + 1]);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  /// Rounds the first `columns` columns and stores them element by element. This suits a column-major matrix, since
  /// eight lanes write neighbours in a column.
  TILEWEFT_DEVICE void store(const Matrix& matrix, int batch, int row, int column, int columns) const {
    const int lane = ptx::lane_index();
    const int first = lane % 4 * 2;
    with_type(matrix.dtype, [&]<DType Type>() {
      const std::int64_t column_bytes = matrix.column_stride * size_of(Type);
      TILEWEFT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int own_row = row + lane / 4 + 8 * half;
        if (own_row >= matrix.rows) break;
        std::byte* to = matrix.at(batch, own_row, column + first);
        TILEWEFT_UNROLL
        for (int next = 0; next < Columns; next += 8, to += 8 * column_bytes) {
          if (first + next < columns) Packed<Type, 1>::store(to, &values[next / 2 + 2 * half]);
          if (first + next + 1 < columns) Packed<Type, 1>::store(to + column_bytes, &values[next / 2 + 2 * half + 1]);
        }
      }
    });
  }

  /// Rounds the first `columns` columns to `dtype`, a strip at a time. `claim()` returns a strip that is free to write,
  /// and `send(strip, column, width)` is called once this lane has written its part.
  template <class Claim, class Send>
  TILEWEFT_DEVICE void emit(DType dtype, int columns, const Claim& claim, const Send& send,
                            int lane = ptx::lane_index()) const {
    with_type(dtype, [&]<DType Type>() {
      constexpr int strip_columns = line_bytes / size_of(Type);
      TILEWEFT_UNROLL
      for (int column = 0; column < Columns; column += strip_columns) {
        if (column >= columns) break;
        Strip& strip = claim();
        const int width = std::min(int{strip_columns}, Columns - column);
        fill<Type>(strip, column, width, lane);
        send(strip, column, width);
      }
    });
  }

 private:
  /// Where this lane's two rows of an addend are.
  using Rows = std::array<const std::byte*, 2>;
  /// An addend's loads are in flight together for this many columns. More would not fit in registers.
  static constexpr int group_columns = std::gcd(Columns, 128);

  /// Calls `take(i, element)` with the element of `addend` for each `values[i]` in the first `columns` columns.
  TILEWEFT_DEVICE static void read(const Addend& addend, Coordinates corner, int columns, const auto& take) {
    const Matrix& matrix = addend.matrix;
    const int lane = ptx::lane_index();
    const int first = lane % 4 * 2;
    const int last_row = static_cast<int>(matrix.rows) - 1;
    // Rows past the edge repeat the last one. They are never stored.
    const Rows starts{matrix.at(corner.batch, std::min(corner.outer + lane / 4, last_row), corner.inner + first),
                      matrix.at(corner.batch, std::min(corner.outer + lane / 4 + 8, last_row), corner.inner + first)};
    with_type(matrix.dtype, [&]<DType Type>() {
      if (addend.aligned && columns % group_columns == 0) {
        read_pairs<Type>(starts, columns, take);
      } else {
        read_singles<Type>(starts, matrix.column_stride * size_of(Type), columns - first, take);
      }
    });
  }

  template <DType Type>
  TILEWEFT_DEVICE static void read_pairs(const Rows& starts, int columns, const auto& take) {
    TILEWEFT_UNROLL
    for (int group = 0; group < Columns; group += group_columns) {
      if (group >= columns) break;
      TILEWEFT_UNROLL
      for (int i = group / 2; i < (group + group_columns) / 2; i += 2) {
        const auto pair = Packed<Type, 2>::load(starts[i / 2 % 2] + i / 4 * 8 * size_of(Type));
        take(i, pair[0]);
        take(i + 1, pair[1]);
      }
    }
  }

  template <DType Type>
  TILEWEFT_DEVICE static void read_singles(Rows at, std::int64_t column_bytes, int columns, const auto& take) {
    TILEWEFT_UNROLL
    for (int pair = 0; pair < Columns / 2; pair += 2) {
      const std::byte*& from = at[pair / 2 % 2];
      const int column = pair / 4 * 8;
      if (column < columns) take(pair, Packed<Type, 1>::load(from)[0]);
      if (column + 1 < columns) take(pair + 1, Packed<Type, 1>::load(from + column_bytes)[0]);
      from += 8 * column_bytes;
    }
  }

  template <DType Type>
  TILEWEFT_DEVICE void fill(Strip& strip, int column, int width, int lane) const {
    if constexpr (Type == DType::f32) {
      const float* first = &values[column / 2];
      TILEWEFT_UNROLL
      for (int i = 0; i < 16; i += 2) {
        if (2 * i >= width) break;
        strip.element<Packed<Type, 2>>(lane / 4 + i / 2 % 2 * 8, i / 4 * 4 + lane % 4) = {{first[i], first[i + 1]}};
      }
    } else {
      TILEWEFT_UNROLL
      for (int number = 0; number < 4; ++number) {
        if (16 * number >= width) break;
        put_square(strip, number, square<Packed<Type, 2>::half>(column / 16 + number), lane);
      }
    }
  }
};

/// The i32 accumulator of an i8 GEMM, in the same layout.
template <int Columns>
struct IntegerAccumulator {
  std::array<std::int32_t, Columns / 2> values;
};

template <DType Type, int Columns>
using AccumulatorFor = std::conditional_t<Type == DType::i8, IntegerAccumulator<Columns>, Accumulator<Columns>>;

/// What an epilogue gets. Integers become the nearest floats, or with `keeps_bits` pass as they are.
template <int Columns>
TILEWEFT_DEVICE Accumulator<Columns> as_floats(const IntegerAccumulator<Columns>& exact, bool keeps_bits) {
  Accumulator<Columns> accumulator;
  TILEWEFT_UNROLL
  for (int i = 0; i < Columns / 2; ++i)
    accumulator.values[i] = keeps_bits ? std::bit_cast<float>(exact.values[i]) : static_cast<float>(exact.values[i]);
  return accumulator;
}

template <int Columns>
TILEWEFT_DEVICE Accumulator<Columns>& as_floats(Accumulator<Columns>& accumulator, bool /*keeps_bits*/) {
  return accumulator;
}

/// A warp's two strips: it fills one while the other is being stored.
using StripPair = std::array<Strip, 2>;

}  // namespace tileweft::detail
