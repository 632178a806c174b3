#pragma once

#include "conv/geometry.hpp"
#include "kernels/mainloop/params.hpp"
#include "runtime/activation.hpp"

// The parameters of the weight gradient's kernels. It is an implicit GEMM whose K runs over the pixels of dy. K is
// split into *slices*, whose partial sums a second kernel adds up. A *tap* is one (r, s) of the filter.

namespace tileweft::detail::conv {

/// TMA loads *boxes* of this many pixels by this many channels.
inline constexpr int box_side = 64;

/// x or dy as an operand of the GEMM. Its rows are a box for each tap and each 64 channels of one *bundle*:
/// neighbouring groups that are multiplied together, of whose product only the diagonal blocks are kept.
struct ImageParams {
  int boxes;
  int bundle_channels;
  Divisor boxes_of_tap;
  Divisor taps_of_row;
  ConvAxis h;
  ConvAxis w;
};

/// The pixels of x or dy that are prefetched into L2 while the previous kernel ends.
struct ImagePrefetch {
  Stack images;
  Divisor pixel_lines;
  int lines;  ///< The total, which may be 0.
};

/// Maps an element of the GEMM's result to its place in dw.
struct Scatter {
  Stack dw;
  Stack c;  ///< Without data if there is none.
  float beta;
  bool swapped;
  int bundle_filters;
  int dy_taps;  ///< The rows of the filter that dy walks, last first.
  int weights;  ///< The extent of x as an operand.
  int line;     ///< The channels of a bundle, with their folded taps.
  int folded_taps;
  bool has_windows;
  Divisor window_pitch;
  Divisor tap_columns;
  Divisor bundle_channels;
  Divisor group_filters;
  Divisor taps_of_row;
};

/// The GEMM keeps its partial sums in *patches* of 4 rows by 8 columns, each a cache line, which follow each other
/// along the rows. A warp then stores whole lines straight from its registers.
inline constexpr int patch_rows = 4;
inline constexpr int patch_columns = 8;

/// The batches of the GEMM are [slices][bundles].
struct WgradParams {
  MainloopParams mainloop;
  StoreParams store;
  ImageParams a;
  ImageParams b;
  Divisor bundles;
  Divisor rows;  ///< `rows` x `columns` are the filter's positions on an image.
  Divisor columns;
  Divisor slices;
  int slice_steps;  ///< From the start of one slice to that of the next.
  int steps;        ///< The K steps of all slices together.
  int loaders;
  bool is_pointwise;  ///< Then the maps are of matrices, [pixels, channels].
  bool scatters;      ///< Whether the epilogue uses `scatter` rather than `store`.
  bool starts_sum_early;
  Matrix partials;  ///< Without data if there is one slice. It is in patches, whatever its strides say.
  ImagePrefetch a_prefetch;
  ImagePrefetch b_prefetch;
  Scatter scatter;
  NoActivation function = {};
};

inline constexpr std::string_view wgrad_name = "wgrad";
inline constexpr std::array wgrad_forms{TileForm{64, Major::mn, Major::mn}, TileForm{128, Major::mn, Major::mn},
                                        TileForm{192, Major::mn, Major::mn}, TileForm{256, Major::mn, Major::mn}};

/// Tiles of 64 rows fill the GPU with fewer slices.
inline constexpr std::array short_wgrad_forms{TileForm{64, Major::mn, Major::mn, 64},
                                              TileForm{128, Major::mn, Major::mn, 64}};

inline constexpr std::array portable_wgrad_forms{
    TileForm{64, Major::mn, Major::mn}, TileForm{128, Major::mn, Major::mn}, TileForm{256, Major::mn, Major::mn}};

/// Copies images, folding into channels the taps that TMA will not walk. A pixel of `to` is
/// [bundles][h.taps][w.taps][bundle_channels]. An axis that stays as it is has one tap.
struct UnfoldParams {
  static constexpr int blocks_per_sm = 3;

  Stack from;
  Stack to;
  ConvAxis h;
  ConvAxis w;
  int pixel_vectors;
  int bundle_channels;
  Divisor height;  ///< Of `to`.
  Divisor width;
};

/// Adds up the slices' partial sums, and finishes them in dw.
struct SumSlicesParams {
  static constexpr int depth = 8;  ///< Loads that a lane has in flight.

  std::byte* partials;  ///< A slice holds its bundles' rows one after another.
  std::int64_t slice_bytes;
  int quads;      ///< Groups of four partial sums in a slice.
  int band_log2;  ///< log2 of the rows whose quads are interleaved: those of a patch, or one row.
  Divisor band_quads;
  Divisor rows;  ///< Of a bundle.
  int slices;
  int teams_log2;
  float alpha;
  bool discards;  ///< Whether to drop the partials from L2 once read. Each cache line must then be read by one team.
  bool scatters;  ///< Otherwise `output` is laid out as the partials are.
  bool is_flat;   ///< Whether `output` is aligned and contiguous, has no addends, and has the partials' extents.
  Output output;
  Scatter scatter;
};

}  // namespace tileweft::detail::conv
