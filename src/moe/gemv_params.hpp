#pragma once

#include "gemm/grouped/gate.hpp"
#include "moe/slots.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail::moe {

/// For both GEMV kernels. The rows of `x` and of the weights are whole vectors.
struct GemvParams {
  static constexpr int up_warps = 8;
  static constexpr int down_warps = 4;

  Slots slots;
  Matrix x;
  Matrix gate_up;
  Matrix down;
  Matrix gate_up_bias;
  Matrix down_bias;
  grouped::Gate gate;
  Matrix gated;  ///< For each slot, its gated values times its weight.
  Output y;
};

}  // namespace tileweft::detail::moe
