#pragma once

#include <array>
#include <string_view>

#include "kernels/mainloop/params.hpp"
#include "runtime/activation.hpp"

namespace tileweft::detail::dense {

struct GemmParams {
  MainloopParams mainloop;
  StoreParams store;
  Activate function;
  Vector* partials = nullptr;  ///< These two are for a `StreamKEpilogue`.
  int* counters = nullptr;
};

/// Tiles for one consumer warpgroup, and for three.
constexpr TileForm short_form(int columns) { return {.columns = columns, .rows = Hopper::short_rows}; }
constexpr TileForm tall_form(int columns) { return {.columns = columns, .rows = Hopper::tall_rows}; }

/// The persistent kernel, whose epilogue stores straight to the output.
inline constexpr std::string_view dense_name = "gemm";
inline constexpr std::array dense_forms{TileForm{64},  TileForm{96},  TileForm{112}, TileForm{128}, TileForm{144},
                                        TileForm{160}, TileForm{192}, TileForm{224}, TileForm{256}};
inline constexpr std::array transposed_forms{TileForm{256, Major::k, Major::mn}, TileForm{256, Major::mn, Major::k},
                                             TileForm{256, Major::mn, Major::mn}};

/// The forms for i8 and TF32.
inline constexpr std::array other_type_forms{TileForm{64}, TileForm{256}};

/// The persistent ping-pong kernel, whose two consumer warpgroups take alternate tiles.
inline constexpr std::string_view ping_pong_name = "ping_pong_gemm";
inline constexpr std::array ping_pong_forms{TileForm{128}};

/// The split-K kernel. It has a cluster for each cluster tile, whose blocks may split K.
inline constexpr std::string_view split_name = "split_gemm";
inline constexpr std::array split_forms{TileForm{16},
                                        TileForm{32},
                                        TileForm{64},
                                        TileForm{80},
                                        TileForm{96},
                                        TileForm{128},
                                        TileForm{160},
                                        TileForm{192},
                                        tall_form(96),
                                        TileForm{32, Major::mn, Major::k},
                                        TileForm{128, Major::mn, Major::k},
                                        TileForm{128, Major::mn, Major::mn}};

/// The split-K kernel with one consumer warpgroup. With few tokens, one of these widths fills the GPU with few splits
/// or none.
inline constexpr std::array short_split_forms{
    short_form(16),  short_form(32),  short_form(48),
    short_form(64),  short_form(96),  short_form(112),
    short_form(128), short_form(160), TileForm{128, Major::mn, Major::mn, Hopper::short_rows}};

/// The stream-K kernel. Like the split-K kernel, it can store either orientation.
inline constexpr std::string_view stream_k_name = "stream_k_gemm";
inline constexpr std::array stream_k_forms{short_form(64), TileForm{128}, TileForm{160}, TileForm{192}, TileForm{256}};
inline constexpr std::array transposed_stream_k_forms{
    TileForm{256, Major::mn, Major::k}, TileForm{256, Major::k, Major::mn},
    TileForm{64, Major::mn, Major::mn, Hopper::short_rows}, TileForm{128, Major::mn, Major::mn},
    TileForm{256, Major::mn, Major::mn}};

/// The kernel that follows it if `StreamK::needs_fix_up`.
inline constexpr std::string_view fix_up_name = "stream_k_fix_up";
struct FixUpParams {
  static constexpr int depth = 8;  ///< The loads that a thread has in flight.

  Schedule schedule;
  const Vector* partials;
  int quads;  ///< The vectors that one piece of every shared tile fills.
  int teams_log2;
  Divisor accumulator_vectors;  ///< Of one lane.
  Divisor cluster_accumulators;
  float alpha;
  Activate function;
  Output output;
};

/// The portable tier has only the persistent grid. Its narrowest tile can also store a column-major output.
inline constexpr int sideways_columns = 32;
inline constexpr std::array portable_forms{TileForm{sideways_columns},
                                           TileForm{128},
                                           TileForm{256},
                                           TileForm{256, Major::k, Major::mn},
                                           TileForm{256, Major::mn, Major::k},
                                           TileForm{256, Major::mn, Major::mn}};
inline constexpr std::array portable_other_type_forms{TileForm{128}};

}  // namespace tileweft::detail::dense
