#pragma once

#include <bit>
#include <cmath>
#include <utility>

#include "kernels/tile/accumulator.hpp"
#include "kernels/tile/fragments.hpp"

namespace tileweft::detail {

/// Multiplies by `mma.sync`, from fragments in registers. Each warp takes `WarpColumns` columns of a tile. The squarer
/// a warp's part, the less shared memory it reads.
template <class TileShape, int WarpColumns = std::min(TileShape::columns, 64)>
class MmaSync {
 public:
  using Shape = TileShape;
  using Stage = Shape::Stage;
  static constexpr int accumulator_count = Shape::columns / WarpColumns;
  using Accumulators = std::array<AccumulatorFor<Shape::type, WarpColumns>, accumulator_count>;

  /// A warp's operands for one slice of K.
  struct Slice {
    std::array<Fragment, accumulator_count> a;
    std::array<Fragment, WarpColumns / 16> b;
  };

  TILEWEFT_DEVICE explicit MmaSync(unsigned warp)
      : row_(warp / accumulator_count * accumulator_count * Hopper::warp_rows),
        column_(warp % accumulator_count * WarpColumns) {}

  /// Where this warp's accumulator `i` starts in the tile.
  [[nodiscard]] TILEWEFT_DEVICE int row_of(int i) const { return row_ + i * Hopper::warp_rows; }
  [[nodiscard]] TILEWEFT_DEVICE int column() const { return column_; }

  [[nodiscard]] TILEWEFT_DEVICE Slice read(const Stage& stage, int slice) const {
    Slice operands{read_a(stage, slice), {}};
    TILEWEFT_UNROLL
    for (int column = 0; column < WarpColumns; column += 16) operands.b[column / 16] = read_b(stage, column, slice);
    return operands;
  }

  /// Multiplies the fragments in `held`, and replaces each with that of `slice` as soon as it has been used.
  TILEWEFT_DEVICE void multiply(Accumulators& accumulators, Slice& held, const Stage& stage, int slice) const {
    const std::array<Fragment, accumulator_count> a = std::exchange(held.a, read_a(stage, slice));
    TILEWEFT_UNROLL
    for (int column = 0; column < WarpColumns; column += 16) {
      Fragment& b = held.b[column / 16];
      TILEWEFT_UNROLL
      for (int i = 0; i < accumulator_count; ++i) {
        mma(&accumulators[i].values[column / 2], a[i], b[0], b[1]);
        mma(&accumulators[i].values[column / 2 + 4], a[i], b[2], b[3]);
      }
      b = read_b(stage, column, slice);
    }
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE std::array<Fragment, accumulator_count> read_a(const Stage& stage, int slice) const {
    std::array<Fragment, accumulator_count> a{};
    TILEWEFT_UNROLL
    for (int i = 0; i < accumulator_count; ++i)
      a[i] = load_fragment<Factor::first, Shape::a_major>(stage.a.storage, row_, 16 * i, slice);
    return a;
  }

  [[nodiscard]] TILEWEFT_DEVICE Fragment read_b(const Stage& stage, int column, int slice) const {
    return load_fragment<Factor::second, Shape::b_major>(stage.b.storage, column_, column, slice);
  }

  template <class Value>
  TILEWEFT_DEVICE static void mma(Value* values, const Fragment& a, std::uint32_t top, std::uint32_t bottom) {
    if constexpr (Shape::type == DType::i8) {
      ptx::mma_i8(values, a, top, bottom);
    } else if constexpr (Shape::type == DType::f32) {
      // Round to nearest even, as TMA does on Hopper, since the tensor cores only drop the low 13 bits. NaN stays NaN.
      const auto round = [](std::uint32_t bits) {
        return std::isnan(std::bit_cast<float>(bits)) ? 0x7FFF'FFFFU : bits + 0xFFFU + (bits >> 13U & 1U);
      };
      ptx::mma_tf32(values, {round(a[0]), round(a[1]), round(a[2]), round(a[3])}, round(top), round(bottom));
    } else {
      ptx::mma<Packed<Shape::type, 1>::half>(values, a, top, bottom);
    }
  }

  unsigned row_;
  unsigned column_;
};

}  // namespace tileweft::detail
