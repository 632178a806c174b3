#pragma once

#include <array>
#include <cstdint>

#include "tileweft/detail/hardware_types.hpp"

// What a `TensorMap` describes. Hopper's driver encodes these for TMA. On older tiers, whose threads do the
// copying, a map holds the layout itself.

namespace tileweft::detail {

/// A tensor of up to five dimensions, fastest first, that is copied in boxes with the 128-byte swizzle.
struct TensorMapLayout {
  void* data;
  int element_bytes;
  std::array<std::int64_t, 5> sizes;
  std::array<std::int64_t, 4> stride_bytes;  ///< Of all dimensions but the first.
  std::array<int, 2> box;
  int rank = 3;
  bool rounds_to_tf32 = false;  ///< Whether floats are rounded to the nearest TF32 as they are loaded.
};

/// Images of 16-bit elements, [N, H, W, C], that are copied in boxes of 64 pixels by 64 channels with the same swizzle.
/// Every array lists its fastest dimension first. A box's pixels are the positions of a filter: they go by `steps`,
/// from `lower` to `upper` beyond the last pixel.
struct Im2colLayout {
  void* data;
  std::array<std::int64_t, 4> sizes;
  std::array<std::int64_t, 3> stride_bytes;
  std::array<int, 2> lower;
  std::array<int, 2> upper;
  std::array<int, 2> steps;
};

/// The layout that a map holds, for a kernel of an older tier.
template <class Layout>
constexpr const Layout& layout_in(const TensorMap& map) {
  static_assert(sizeof(Layout) <= sizeof map);
  // NOLINTNEXTLINE(bugprone-casting-through-void): kernels call it as a constexpr function, which may not reinterpret.
  return *static_cast<const Layout*>(static_cast<const void*>(&map));
}

}  // namespace tileweft::detail
