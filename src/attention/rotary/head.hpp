#pragma once

#include "attention/rotary/setting.hpp"
#include "norm/row.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail::attention {

/// The columns that a lane holds of a head of up to `Size`: every 32nd pair, from its own number on.
template <int Size>
class LaneColumns {
 public:
  static constexpr int pairs = Size / 2 / warp_size;
  using Bits = std::array<std::array<std::uint16_t, 2>, pairs>;

  TILEWEFT_DEVICE LaneColumns(const Angles& angles, int lane, int head_size)
      : angles(angles), lane_(lane), head_size_(head_size) {
    TILEWEFT_UNROLL
    for (int i = 0; i < 2 * pairs; ++i) columns_[i] = ptx::opaque(angles.column(pair(i / 2), i % 2));
  }

  [[nodiscard]] TILEWEFT_DEVICE int pair(int i) const { return i * warp_size + lane_; }

  /// Calls `action(i, side, column)` for those that lie within the head.
  TILEWEFT_DEVICE void for_each(const auto& action) const {
    TILEWEFT_UNROLL
    for (int i = 0; i < 2 * pairs; ++i) {
      if (columns_[i] < head_size_) action(i / 2, i % 2, columns_[i]);
    }
  }

  /// `element(column)` is a reference to the element in memory.
  [[nodiscard]] TILEWEFT_DEVICE Bits load(const auto& element) const {
    Bits bits{};
    for_each([&](int i, int side, int column) { bits[i][side] = element(column); });
    return bits;
  }
  TILEWEFT_DEVICE void store(const Bits& bits, const auto& element) const {
    for_each([&](int i, int side, int column) { element(column) = bits[i][side]; });
  }

  /// Stores zeros past the head's end, up to `Size`.
  TILEWEFT_DEVICE void store_all(const Bits& bits, const auto& element) const {
    TILEWEFT_UNROLL
    for (int i = 0; i < 2 * pairs; ++i) element(columns_[i]) = columns_[i] < head_size_ ? bits[i / 2][i % 2] : 0;
  }

  const Angles& angles;

 private:
  int lane_;
  int head_size_;
  std::array<int, 2 * pairs> columns_{};
};

/// The `element` of `LaneColumns` for a contiguous row.
TILEWEFT_DEVICE auto elements_at(const std::byte* row) {
  return [row](unsigned column) -> std::uint16_t& {
    return reinterpret_cast<std::uint16_t*>(const_cast<std::byte*>(row))[column];
  };
}

/// The same for a row of a `HeadTile` of so many rows.
TILEWEFT_DEVICE auto elements_in(void* tile, int rows, int row) {
  return [=](unsigned column) -> std::uint16_t& {
    constexpr unsigned panel = 64;
    return static_cast<std::uint16_t*>(tile)[(column / panel * rows + row) * panel + (column % panel ^ (row & 7) * 8)];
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
    if (!norm || norm->weight.data == nullptr) return;
    const Matrix& weight = norm->weight;
    with_type(weight.dtype, [&]<DType Weight>() {
      own.for_each([&](int i, int side, int column) { weights_[i][side] = load<Weight>(weight.data, weight, column); });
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

  const Own& own_;
  const std::optional<NormSetting>& norm_;
  Values cos_{};
  Values sin_{};
  Values weights_{};
};

}  // namespace tileweft::detail::attention
