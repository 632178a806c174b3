#pragma once

#include "gemm/grouped/kernel/scheduler.hpp"
#include "kernels/epilogue/store.hpp"

namespace tileweft::detail::grouped {

template <std::size_t Count>
TILEWEFT_DEVICE void fill_with_nan(std::array<float, Count>& values) {
  TILEWEFT_UNROLL
  for (std::size_t i = 0; i < Count; ++i) values[i] = not_a_number;
}

/// Adds the group's bias, gates, and has `Store` write the rows that lie within the group. Only Hopper's kernels gate,
/// since a warp must hold both halves of a tile, and only into a padded matrix of the operands' type.
template <class Shape, class Store>
struct GroupedEpilogue : Store {
  using Store::Store;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& sums, const GroupTile& tile, int row) {
    const GroupedParams& params = this->params_;
    if (tile.batch == nan_group) fill_with_nan(sums.values);
    if (params.bias.data != nullptr && tile.batch >= 0) add_bias(sums, tile);
    const bool is_stored = row < tile.rows.end;
    if (!is_stored) row = static_cast<int>(params.store.output.matrix.rows);
    Tile ragged = tile;
    ragged.batch = tile.rows.end;
    if constexpr (Shape::gpu.has_wgmma) {
      if (params.gate.is_on()) {
        Accumulator<Columns / 2> result = gated(sums, is_stored);
        ragged.column /= 2;
        return this->write_in_boxes(result, ragged, row);
      }
    }
    Store::write(sums, ragged, row);
  }

 private:
  template <int Columns>
  TILEWEFT_DEVICE void add_bias(Accumulator<Columns>& sums, const Tile& tile) const {
    const GroupedParams& params = this->params_;
    constexpr int half_values = Columns / 4;
    TILEWEFT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = params.first_output(tile.column, Columns, half) + opaque_lane() % 4 * 2;
      const std::byte* const bias = params.bias.data + 2 * (tile.batch * params.bias.row_stride + first);
      TILEWEFT_UNROLL
      for (int i = 0; i < half_values; ++i) {
        const int column = i / 4 * 8 + i % 2;
        if (first + column < params.outputs)
          sums.values[half * half_values + i] += Packed<Shape::type, 1>::load(bias + 2 * column)[0];
      }
    }
  }

  /// Warp-wide.
  template <int Columns>
  [[nodiscard]] TILEWEFT_DEVICE Accumulator<Columns / 2> gated(const Accumulator<Columns>& sums, bool is_stored) const {
    constexpr int count = Columns / 4;
    const Gate& gate = this->params_.gate;
    const bool is_interleaved = gate.gating == Gating::interleaved;
    Accumulator<Columns / 2> result;
    if (!is_stored) return {};
    if (!is_interleaved && gate.is_swiglu()) {
      TILEWEFT_UNROLL
      for (int i = 0; i < count; ++i) result.values[i] = Gate::swiglu(sums.values[i], sums.values[count + i]);
      return result;
    }
    std::array<float, count> ups;
    TILEWEFT_UNROLL
    for (int i = 0; i < count; ++i) {
      result.values[i] = is_interleaved ? sums.values[2 * i] : sums.values[i];
      ups[i] = is_interleaved ? sums.values[2 * i + 1] : sums.values[count + i];
    }
    gate.apply(result.values, ups);
    if (is_interleaved) pair_up(result);
    return result;
  }

  /// Interleaved factors leave lane t of a quad with outputs t and t + 4 of every eight. An accumulator has 2 t and the
  /// next.
  template <int Columns>
  TILEWEFT_DEVICE static void pair_up(Accumulator<Columns>& gated) {
    const int lane = opaque_lane();
    const bool is_odd = lane % 2 == 1;
    const bool is_high = lane % 4 >= 2;
    const int source = lane / 4 * 4 + lane % 2 * 2 + (is_high ? 1 : 0);
    const auto from = [](float value, int other) {
      return std::bit_cast<float>(ptx::broadcast(std::bit_cast<int>(value), other));
    };
    const auto exchanged = [&](float low, float high) {
      const float first = from(is_odd ? high : low, source);
      const float second = from(is_odd ? low : high, source ^ 1);
      return std::pair{is_high ? second : first, is_high ? first : second};
    };
    TILEWEFT_UNROLL
    for (int i = 0; i < Columns / 2; i += 4) {
      const auto [top, top_next] = exchanged(gated.values[i], gated.values[i + 2]);
      const auto [bottom, bottom_next] = exchanged(gated.values[i + 1], gated.values[i + 3]);
      gated.values[i] = top;
      gated.values[i + 1] = top_next;
      gated.values[i + 2] = bottom;
      gated.values[i + 3] = bottom_next;
    }
  }
};

template <class Store>
struct WgradEpilogue : Store {
  using Store::Store;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& sums, const GroupTile& tile, int row) {
    if (tile.rows.end == nan_group) fill_with_nan(sums.values);
    Store::write(sums, tile, row);
  }
};

}  // namespace tileweft::detail::grouped
