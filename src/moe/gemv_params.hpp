#pragma once

#include "gemm/grouped/gate.hpp"
#include "gemm/w4a16/gemv/params.hpp"
#include "moe/slots.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::moe {

/// A *team* of warps shares the `steps` of one sum. Each takes `share` of them.
struct TeamShape {
  int log_warps = 0;
  int steps = 0;
  int share = 0;
};

/// For both GEMVs with weights of 16 bits. Their rows, and those of `x`, are whole vectors.
struct GemvParams {
  static constexpr int up_warps = 8;
  static constexpr int down_warps = 4;
  static constexpr int sweep_bytes = 512;  ///< A step is a *sweep*: what a warp loads of a row at once.
  static constexpr int down_depth = 8;     ///< Steps in flight.

  Slots slots;
  Matrix x;
  Matrix gate_up;
  Matrix down;
  Matrix gate_up_bias;
  Matrix down_bias;
  grouped::Gate gate;
  Matrix gated;  ///< For each slot, its gated values times its weight.
  Output y;
  Divisor top_k = Divisor(slots.top_k());
  Divisor slot_items = Divisor(static_cast<int>(gated.columns));   ///< Of the first kernel.
  Divisor token_items = Divisor(static_cast<int>(down.rows / 2));  ///< Of the second.
  TeamShape down_team = {};
  Divisor row_sweeps = Divisor(1);  ///< Of `down`.
};

/// For one of the GEMVs with weights of 4 bits. The first writes a row for each token, in which each slot has whole
/// steps of the second: its gated values times its weight.
struct PackedGemvParams {
  /// The two take different halves of an SM.
  static constexpr w4a16::GemvForm form(bool is_up) {
    return is_up ? w4a16::GemvForm::with_norm : w4a16::GemvForm::in_layer;
  }
  static std::string kernel(DType type, bool is_up) {
    return (is_up ? "experts_up_" : "experts_down_") + w4a16::GemvParams::kernel(type);
  }

  w4a16::GemvParams gemv;  ///< For the first token.
  Divisor token_blocks;
  Divisor slot_extent;  ///< A slot's warp tiles in the first product, and its steps in the second.
  int expert_lines;
  int outputs;  ///< Of one expert.
  Slots slots;
  Matrix bias;
  grouped::Gate gate;
};

}  // namespace tileweft::detail::moe
