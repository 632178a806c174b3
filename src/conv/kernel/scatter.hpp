#pragma once

#include "conv/params.hpp"
#include "kernels/tile/elements.hpp"

namespace tileweft::detail::conv {

/// Stores one element of the GEMM's result to dw, with beta * c added. It drops the elements that come from padding,
/// and those that pair one group's filter with another group's channel.
TILEWEFT_DEVICE void scatter(const Scatter& to, float sum, int bundle, int row, int column) {
  const int dy_place = to.swapped ? column : row;
  const int x_place = to.swapped ? row : column;
  const int dy_tap = to.dy_taps > 1 ? dy_place / box_side : 0;
  const int bundle_filter = dy_place - dy_tap * box_side;
  const int walked_tap = to.tap_columns.divide(x_place);
  const int in_line = x_place - walked_tap * to.tap_columns.value();
  const int window_tap = to.window_pitch.divide(in_line);
  const int in_pixel = in_line - window_tap * to.window_pitch.value();
  const int folded_tap = to.bundle_channels.divide(in_pixel);
  const auto group_channels = static_cast<int>(to.dw.first.columns);
  const int channel =
      in_pixel - folded_tap * to.bundle_channels.value() - to.group_filters.divide(bundle_filter) * group_channels;
  const int filter = bundle * to.bundle_filters + bundle_filter;
  const int tap = walked_tap * to.folded_taps + folded_tap;
  const int x_row = to.has_windows ? tap : to.taps_of_row.divide(tap);
  const int r = x_row + to.dy_taps - 1 - dy_tap;
  const int s = to.has_windows ? window_tap : tap - x_row * to.taps_of_row.value();
  if (dy_tap >= to.dy_taps || bundle_filter >= to.bundle_filters || filter >= to.dw.layers) return;
  if (x_place >= to.weights || in_line >= to.line || folded_tap >= to.folded_taps) return;
  if (r >= to.dw.first.batches || channel < 0 || channel >= group_channels) return;
  const auto at = [&](const Stack& weights) { return weights[filter].at(r, s, channel); };
  if (to.c.first.data != nullptr)
    with_type(to.c.first.dtype, [&]<DType Type>() { sum += to.beta * Packed<Type, 1>::load(at(to.c))[0]; });
  with_type(to.dw.first.dtype, [&]<DType Type>() { Packed<Type, 1>::store(at(to.dw), &sum); });
}

}  // namespace tileweft::detail::conv
