#pragma once

#include <string>

#include "conv/geometry.hpp"
#include "runtime/matrix.hpp"

namespace tileweft::detail::conv {

/// A thread accumulates one row of `taps` taps for `channels` neighbouring channels. Both are compile-time constants.
struct DepthwiseForm {
  int taps;
  int channels;

  [[nodiscard]] std::string kernel(DType type) const;
};

inline constexpr std::array depthwise_forms{DepthwiseForm{3, 8}, DepthwiseForm{7, 4}};

/// How a depthwise layer is divided. A block takes one *tile* of the channels for one slice of the pixels, and its
/// threads are [teams][rows of the filter][lanes]. Each *team* has its own *runs* of pixels, which lie along rows of
/// dy.
struct DepthwiseWork {
  static constexpr int threads = 512;
  static constexpr int run_pixels = 7;  ///< It divides the widths that images of 224 pixels are pooled to.

  DepthwiseForm form;
  int tiles;
  int slices;
  int teams;
  int lanes;
  int runs;  ///< Runs are numbered [images][row_runs][rows], so that L1 still holds most of the next run's x.
  int team_runs;
  Divisor row_runs;
  Divisor rows;
};

struct DepthwiseParams {
  DepthwiseWork work;
  Stack x;
  Stack dy;
  ConvAxis h;
  ConvAxis w;
  Matrix partials;  ///< [slices, taps, channels]
};

}  // namespace tileweft::detail::conv
