#pragma once

#include <string>

#include "gemm/common/gemv_params.hpp"
#include "quant/packing/weight_tile.hpp"

namespace tileweft::detail::w4a16 {

/// What a kernel is compiled for, besides its type.
enum class GemvForm : std::uint8_t {
  alone,  ///< For a call on its own. It takes a whole SM.
  /// For a model's layers. These take an `SmHalf`, load early if they may, and scale their sums and not their weights.
  in_layer,
  with_norm,
};

/// A *unit* is one step of one warp tile. A block's units are numbered along K first.
struct GemvParams {
  static constexpr int warps = 16;
  /// The units that each warp has in flight. More keep memory busier, but delay a short call's x and first units.
  static constexpr int few_stages = 2;
  static constexpr int many_stages = 3;

  /// The stages of a form for a model's layers: what fits beside a token of the MLP's width, or of the model's.
  static constexpr int stages_of(GemvForm form) { return form == GemvForm::with_norm ? 5 : 4; }

  static std::string kernel(DType type, GemvForm form = GemvForm::alone) {
    constexpr std::array prefixes{"w4a16_", "w4a16_layer_", "w4a16_norm_"};
    return std::string(prefixes.at(static_cast<int>(form))) + (type == DType::f16 ? "gemv_sm90_f16" : "gemv_sm90_bf16");
  }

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
  int barriers_at;        ///< One for each warp.
  int token_thread_bits;  ///< So many threads share the epilogue of a token.
  GemvResult result;

  [[nodiscard]] int blocks() const { return ceil_div(warp_tiles, block_warp_tiles); }
  [[nodiscard]] int shared_bytes() const { return barriers_at + warps * int{sizeof(Mbarrier)}; }
};

}  // namespace tileweft::detail::w4a16
