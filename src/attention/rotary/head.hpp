#pragma once

#include "attention/rotary/setting.hpp"
#include "norm/row.hpp"

namespace tileweft::detail::attention {

/// The columns that a lane holds of a head of up to `Size`: every 32nd pair, from its own number on.
template <int Size>
struct LaneColumns {
  static constexpr int pairs = Size / 2 / warp_size;
  using Bits = std::array<std::array<std::uint16_t, 2>, pairs>;

  const Angles& angles;
  int lane;

  [[nodiscard]] TILEWEFT_DEVICE int pair(int i) const { return i * warp_size + lane; }

  /// Calls `action(i, side, column)` for those that lie within `columns`.
  TILEWEFT_DEVICE void for_each(int columns, const auto& action) const {
    TILEWEFT_UNROLL
    for (int i = 0; i < 2 * pairs; ++i) {
      const int column = angles.column(pair(i / 2), i % 2);
      if (column < columns) action(i / 2, i % 2, column);
    }
  }

  /// `element(column)` is a reference to the element in memory.
  [[nodiscard]] TILEWEFT_DEVICE Bits load(int columns, const auto& element) const {
    Bits bits{};
    for_each(columns, [&](int i, int side, int column) { bits[i][side] = element(column); });
    return bits;
  }
  TILEWEFT_DEVICE void store(const Bits& bits, int columns, const auto& element) const {
    for_each(columns, [&](int i, int side, int column) { element(column) = bits[i][side]; });
  }
};

/// The `element` for a row of `source`.
TILEWEFT_DEVICE auto elements_of(const RowSource& source, std::byte* row) {
  return [&source, row](int column) -> std::uint16_t& {
    return reinterpret_cast<std::uint16_t*>(row)[column * source.column_stride];
  };
}

/// A lane's angles for one token and its weights of the norm, with which a warp can rotate any number of heads.
template <Half Type, int Size>
class HeadRotation {
 public:
  using Own = LaneColumns<Size>;

  TILEWEFT_DEVICE HeadRotation(const Own& own, const std::optional<NormSetting>& norm, int sequence, int token)
      : own_(own), norm_(norm) {
    const Angles& angles = own.angles;
    const std::byte* const cos = angles.cos.at(sequence, token, 0);
    const std::byte* const sin = angles.sin.at(sequence, token, 0);
    with_type(angles.cos.dtype, [&]<DType Table>() {
      TILEWEFT_UNROLL
      for (int i = 0; i < 2 * Own::pairs && angles.size > 0; ++i) {
        // A pair that does not turn reads the first angle, so that no load waits behind a branch.
        const int column = angles.turns(own.pair(i / 2)) ? angles.table_column(own.pair(i / 2), i % 2) : 0;
        cos_[i / 2][i % 2] = load<Table>(cos, angles.cos, column);
        sin_[i / 2][i % 2] = load<Table>(sin, angles.sin, column);
      }
    });
    if (!norm) return;
    const Matrix& weight = norm->weight;
    with_type(weight.dtype, [&]<DType Weight>() {
      own.for_each(static_cast<int>(weight.columns),
                   [&](int i, int side, int column) { weights_[i][side] = load<Weight>(weight.data, weight, column); });
    });
  }

  /// Warp-wide.
  TILEWEFT_DEVICE void apply(Own::Bits& bits) const {
    Values values;
    float squares = 0;
    TILEWEFT_UNROLL
    for (int i = 0; i < Own::pairs; ++i) {
      values[i] = {ptx::widen<Type>(bits[i][0]), ptx::widen<Type>(bits[i][1])};
      squares += values[i][0] * values[i][0] + values[i][1] * values[i][1];
    }
    if (norm_) {
      ptx::sync_warp();
      const float factor = norm_->factor(sum_over_warp(squares));
      TILEWEFT_UNROLL
      for (int i = 0; i < 2 * Own::pairs; ++i)
        values[i / 2][i % 2] *= factor * (weights_[i / 2][i % 2] + norm_->weight_offset);
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < Own::pairs; ++i) {
      if (own_.angles.turns(own_.pair(i))) values[i] = turned(values[i], cos_[i], sin_[i]);
      const std::uint32_t both = ptx::pack<Type>(values[i][0], values[i][1]);
      bits[i] = {static_cast<std::uint16_t>(both), static_cast<std::uint16_t>(both >> 16U)};
    }
  }

 private:
  using Values = std::array<std::array<float, 2>, Own::pairs>;

  template <DType Of>
  TILEWEFT_DEVICE static float load(const std::byte* row, const Matrix& matrix, int column) {
    return Packed<Of, 1>::load(row + column * (matrix.column_stride * size_of(Of)))[0];
  }

  Own own_;
  const std::optional<NormSetting>& norm_;
  Values cos_{};
  Values sin_{};
  Values weights_{};
};

}  // namespace tileweft::detail::attention
