#pragma once

#include "gemm/grouped/gate.hpp"
#include "moe/slots.hpp"
#include "quant/packing/weight_tile.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::moe {

/// A *team* of warps shares the `steps` of one sum. Each takes `share` of them.
struct TeamShape {
  int log_warps = 0;
  int steps = 0;
  int share = 0;
};

/// Where the weight tiles of a stack of 4-bit experts lie.
struct PackedStack {
  quant::WeightTile weight_tile = {};
  int weight_tile_bytes = 0;
  int lines = 0;  ///< Of one expert.
  Divisor steps = Divisor(1);
};

/// For the GEMV kernels. The rows of `x`, and of weights of 16 bits, are whole vectors.
struct GemvParams {
  static constexpr int up_warps = 8;
  static constexpr int down_warps = 4;
  static constexpr int packed_warps = 8;
  static constexpr int sweep_bytes = 512;  ///< In 16 bits a step is a *sweep*: what a warp loads of a row at once.
  static constexpr int down_depth = 8;     ///< Steps in flight.
  static constexpr int packed_depth = 4;

  Slots slots;
  Matrix x;
  Matrix gate_up;
  Matrix down;
  Matrix gate_up_bias;
  Matrix down_bias;
  grouped::Gate gate;
  Matrix gated;  ///< For each slot, its gated values times its weight.
  Output y;
  TeamShape up_team = {};
  TeamShape down_team = {};
  Divisor row_sweeps = Divisor(1);  ///< Of `down`.
  PackedStack packed_gate_up = {};
  PackedStack packed_down = {};
};

}  // namespace tileweft::detail::moe
