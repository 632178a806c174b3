#pragma once

#include <array>
#include <string>

#include "runtime/activation.hpp"
#include "runtime/output.hpp"

// The *direct* kernel multiplies 16-bit operands of any strides straight from global memory, with a warp for each tile.
// It serves what the GEMM kernel does badly: batches of products far smaller than its tiles, and few tokens with a
// weight that TMA cannot read in place.

namespace tileweft::detail::dense {

struct DirectForm {
  static constexpr int rows = 16;
  static constexpr int step_depth = 32;  ///< A *step* of K is a vector for each of the four lanes that share a row.

  int columns;
  int steps;  ///< The steps that a warp loads together, in one *round*.

  [[nodiscard]] constexpr int round_depth() const { return steps * step_depth; }
  [[nodiscard]] std::string kernel(DType type) const {
    return "direct_gemm_16x" + std::to_string(columns) + (type == DType::f16 ? "_f16" : "_bf16");
  }
};

/// The first keeps many bytes of a long K in flight, and the second loads a tiny product's operands few times.
inline constexpr std::array direct_forms{DirectForm{8, 4}, DirectForm{32, 1}};

struct DirectParams {
  static constexpr int warps = 8;
  static constexpr int blocks_per_sm = 2;

  struct Operand {
    Matrix matrix;
    std::uintptr_t limit;  ///< Its `vector_limit`.
  };

  Operand a;
  Operand b;
  int tiles;
  Divisor tiles_down;
  Divisor tiles_across;
  int splits_log2;  ///< Of the neighbouring warps that share a tile, and take its rounds in turn.
  float alpha;
  Output output;
  Activate function;
};

}  // namespace tileweft::detail::dense
