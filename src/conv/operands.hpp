#pragma once

#include <optional>

#include "conv/params.hpp"
#include "conv/problem.hpp"
#include "gemm/dense/problem.hpp"
#include "runtime/memory.hpp"

// How x and dy become operands that TMA can load.

namespace tileweft::detail::conv {

struct ImageOperand {
  Stack source;
  int bundles;
  int bundle_channels;  ///< In `source`.
  /// The taps of an axis are either *walked* by TMA's im2col mode, or *folded* into channels by an explicit copy.
  ConvAxis walked_h;
  ConvAxis walked_w;
  ConvAxis folded_h;
  ConvAxis folded_w;
  /// With more than one tap, TMA sees the copy as overlapping windows along the width, and each window's pixels as
  /// channels. The copy then folds only the rows of one stride, so it is hardly larger than the source.
  ConvAxis window = {1};

  [[nodiscard]] int folded_taps() const { return folded_h.taps * folded_w.taps; }
  /// The channels of a bundle, as TMA sees them.
  [[nodiscard]] int line() const { return window.taps * window_pitch(); }
  [[nodiscard]] int window_pitch() const { return round_up(folded_taps() * bundle_channels, window.taps > 1 ? 8 : 1); }
  [[nodiscard]] int boxes() const { return walked_h.taps * walked_w.taps * ceil_div(line(), box_side); }
  /// Its rows in the GEMM, less the padding at their end.
  [[nodiscard]] int extent() const { return boxes() * box_side - (round_up(line(), box_side) - line()); }
  /// Whether no padding lies between its rows.
  [[nodiscard]] bool is_dense() const { return window.taps == 1 && extent() == walked_h.taps * walked_w.taps * line(); }
  /// The operand as a [pixels, channels] matrix, if it is pointwise and TMA can load it in place.
  [[nodiscard]] std::optional<Matrix> as_matrix() const;
  /// The size of the copy that it needs, or 0.
  [[nodiscard]] std::size_t staged_bytes() const;
};

struct WgradOperands {
  ImageOperand x;
  ImageOperand dy;  ///< It may walk the filter's rows in x's place.

  [[nodiscard]] int rows() const { return dy.walked_h.positions(); }
  [[nodiscard]] int columns() const { return dy.walked_w.positions(); }
  [[nodiscard]] int steps() const {
    return static_cast<int>(ceil_div(dy.source.layers * rows() * columns(), box_side));
  }
};

/// A pure function.
WgradOperands operands_of(const WgradProblem& problem);
/// One bundle, with nothing walked or folded.
ImageOperand plain_operand(const Stack& images);

/// A *plane* is one channel of one image. If a pointwise layer's planes are contiguous, as in NCHW, its gradient is the
/// sum of a dense product for each image. Returns those products, with their fp32 results not yet placed, if writing
/// and adding the results costs less than transposing x and dy.
std::optional<dense::GemmProblem> plane_products(const WgradProblem& problem);

/// If a pointwise layer's x and dy are matrices of pixels, its gradient is one dense product, which is returned here.
std::optional<dense::GemmProblem> pointwise_product(const WgradProblem& problem, const Output& output);

/// Makes the copy in `staged`, if one is needed, and gives the images to load from.
Stack stage_images(const Queue& queue, const ImageOperand& operand, std::byte* staged);
/// As `stage_images`, but returns the images' tensor map.
TensorMap set_up_images(const Queue& queue, const ImageOperand& operand, std::byte* staged);
ImageParams params_of(const ImageOperand& operand);
/// What to prefetch, for `pixels` pixels over all slices.
ImagePrefetch prefetch_of(const ImageOperand& operand, std::int64_t pixels);

}  // namespace tileweft::detail::conv
