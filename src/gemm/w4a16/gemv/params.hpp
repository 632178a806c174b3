#pragma once

#include <string>

#include "gemm/common/gemv_params.hpp"
#include "quant/packing/weight_tile.hpp"

namespace tileweft::detail::w4a16 {

/// A *unit* is one step of one warp tile. A block's units are numbered along K first.
struct GemvParams {
  static constexpr int warps = 16;
  /// The units that each warp has in flight. More keep memory busier, but delay a short call's x and first units.
  static constexpr int few_stages = 2;
  static constexpr int many_stages = 3;
  static constexpr int early_stages = 6;  ///< The most for weights that are loaded early, which delay nothing.

  static std::string kernel(DType type) { return type == DType::f16 ? "w4a16_gemv_sm90_f16" : "w4a16_gemv_sm90_bf16"; }

  const std::byte* weight;
  quant::WeightTile weight_tile;
  int weight_tile_bytes;
  Divisor steps;
  int warp_tiles;
  int block_warp_tiles;
  Divisor warp_units;
  int stages;  ///< Shared memory starts with weight tiles, in which each warp has a warp tile for each stage.

  GemvInput x;
  int sums_at;
  int token_thread_bits;  ///< So many threads share the epilogue of a token.
  GemvResult result;
};

}  // namespace tileweft::detail::w4a16
