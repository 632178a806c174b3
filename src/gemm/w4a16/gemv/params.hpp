#pragma once

#include <string>

#include "quant/packing/weight_tile.hpp"
#include "runtime/activation.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::w4a16 {

/// A *unit* is one step of one warp tile. A block's units are numbered along K first.
struct GemvParams {
  static constexpr int most_tokens = 8;
  static constexpr int warps = 16;
  /// The units that each warp has in flight. More keep memory busier, but delay a short call's x and first units.
  static constexpr int few_stages = 2;
  static constexpr int many_stages = 3;
  static constexpr int shared_bytes = 227 << 10;

  static std::string kernel(DType type) { return type == DType::f16 ? "w4a16_gemv_sm90_f16" : "w4a16_gemv_sm90_bf16"; }

  const std::byte* weight;
  quant::WeightTile weight_tile;
  int weight_tile_bytes;
  Divisor steps;
  int warp_tiles;
  int block_warp_tiles;
  Divisor warp_units;
  int stages;  ///< Shared memory starts with weight tiles, in which each warp has a warp tile for each stage.

  const std::byte* x;
  std::int64_t x_row_bytes;
  int x_bytes;  ///< Of one token.
  int tokens;
  int x_at;     ///< Where x lies in shared memory,
  int x_pitch;  ///< with this many bytes for each token.
  int sums_at;

  float alpha;
  Activate function;
  Output output;
};

}  // namespace tileweft::detail::w4a16
