#pragma once

#include "conv/kernel/scatter.hpp"
#include "kernels/epilogue/store.hpp"
#include "kernels/mainloop/table.hpp"

// What the kernels of a weight gradient share, on every tier.

namespace tileweft::detail::conv {

/// A position of the filter on an image, which is a pixel (p, q) of dy.
struct Position {
  int image;
  int p;
  int q;

  TILEWEFT_DEVICE Position(const WgradParams& params, int number) {
    const int row = params.columns.divide(number);
    image = params.rows.divide(row);
    p = row - image * params.rows.value();
    q = number - row * params.columns.value();
  }
};

/// One of an operand's boxes.
struct Box {
  int channel = 0;
  std::uint32_t tap = 0;  ///< Its offset from the filter's corner: down in the high half, and across in the low half.

  TILEWEFT_DEVICE static Box of(const ImageParams& image, int bundle, int number) {
    const int tap = image.boxes_of_tap.divide(number);
    const int r = image.taps_of_row.divide(tap);
    return {bundle * image.bundle_channels + (number - tap * image.boxes_of_tap.value()) * box_side,
            static_cast<std::uint32_t>(r * image.h.dilation) << 16U | (tap - r * image.w.taps) * image.w.dilation};
  }

  [[nodiscard]] TILEWEFT_DEVICE std::uint16_t down() const { return static_cast<std::uint16_t>(tap >> 16U); }
  [[nodiscard]] TILEWEFT_DEVICE std::uint16_t across() const { return static_cast<std::uint16_t>(tap); }
};

/// Stores a slice's partial sums to workspace. If there is only one slice, it stores or scatters the result to dw.
template <class Shape>
class WgradEpilogue : public StoreEpilogue<Shape, WgradParams> {
  using Store = StoreEpilogue<Shape, WgradParams>;
  using Store::params_;

 public:
  /// Where the tile allows, registers are left for a block of `sum_slices` on the same SM.
  static constexpr int register_limit = Shape::columns <= 192 ? 128 : 0;

  using Store::Store;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    if (params_.partials.data != nullptr) return store_partials(accumulator, tile, row);
    if (!params_.scatters) return Store::write(accumulator, tile, row);
    accumulator.emit(
        DType::f32, Columns, [&]() -> Strip& { return this->strips_[0]; },
        [&](Strip& strip, int column, int /*width*/) {
          const int lane = opaque_lane();
          ptx::sync_warp();
          TILEWEFT_NO_UNROLL
          for (int i = 0; i < Hopper::warp_rows; ++i) {
            scatter(params_.scatter, params_.store.alpha * strip.element<float>(i, lane), tile.batch, row + i,
                    tile.column + column + lane);
          }
          ptx::sync_warp();
        },
        opaque_lane());
  }

 private:
  template <int Columns>
  TILEWEFT_DEVICE void store_partials(const Accumulator<Columns>& accumulator, const Tile& tile, int first_row) const {
    const Matrix& partials = params_.partials;
    const int lane = epilogue_lane<Shape>();
    TILEWEFT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane / 16 * patch_rows;
      const int columns = row < partials.rows ? static_cast<int>(partials.row_stride) - tile.column : 0;
      float* const to = reinterpret_cast<float*>(partials.data) + tile.batch * partials.batch_stride +
                        row * partials.row_stride + tile.column * patch_rows + lane % 16 * 2;
      TILEWEFT_UNROLL
      for (int column = 0; column < Columns; column += patch_columns) {
        if (column < columns)
          Packed<DType::f32, 2>::store(reinterpret_cast<std::byte*>(to + column * patch_rows),
                                       &accumulator.values[column / 2 + 2 * half]);
      }
    }
  }
};

}  // namespace tileweft::detail::conv
