#pragma once

#include <compare>
#include <cstdint>

namespace tileweft::detail::conv {

/// How a filter moves along one axis of an image.
struct ConvAxis {
  int size;
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int before = 0;
  int after = 0;

  [[nodiscard]] constexpr int reach() const { return (taps - 1) * dilation; }
  [[nodiscard]] constexpr int positions() const { return (size + before + after - reach() - 1) / stride + 1; }
  /// The pixel under a tap, which may lie in the padding.
  [[nodiscard]] constexpr int pixel(int position, int tap) const { return position * stride + tap * dilation - before; }
  [[nodiscard]] constexpr bool contains(int pixel) const {
    return static_cast<unsigned>(pixel) < static_cast<unsigned>(size);
  }

  friend auto operator<=>(const ConvAxis&, const ConvAxis&) = default;
};

}  // namespace tileweft::detail::conv
