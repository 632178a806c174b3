#pragma once

#include "gemm/grouped/gate.hpp"
#include "moe/slots.hpp"
#include "runtime/output.hpp"

// The steps between the GEMMs. Matrices of rows are padded ones, of the tokens' type, unless they say otherwise.

namespace tileweft::detail::moe {

/// A warp moves a *piece* of so many columns of a token.
inline constexpr int piece_columns = 256;

/// Copies each token to the rows of its slots.
struct SpreadParams {
  Slots slots;
  const int* row_of_slot;
  Output tokens;  ///< Is only read.
  Matrix rows;
  const int* first_unused = nullptr;  ///< If it is set, the rows from this one to the slots' count become zeros.
};

/// Sums each token's rows in the order of its slots, times their weights if there are any.
struct CombineParams {
  Slots slots;
  const int* row_of_slot;
  Matrix rows;
  Output tokens;
  /// Whether the kernel before has waited for the slots' rows and weights, so that they may be read while it ends.
  bool has_early_slots = false;
  int item_pieces = 1;  ///< Those that a warp takes at a time. `run_step` sets it.
};

/// Gates each row's `factors`, which may have any strides.
struct GateRowsParams {
  Slots slots;
  const int* row_of_slot;
  grouped::Gate gate;
  Matrix factors;
  bool is_whole_vectors;  ///< Whether the gates and the ups both are.
  Matrix gated;
};

/// The backward pass of that. `gated` comes with g = dy * down, for which a slot's weight has the gradient g . gated +
/// dy . down_bias. It leaves with the gated values times the weight, which the gradient of `down` needs.
struct GateGradientParams : GateRowsParams {
  Matrix d_factors;
  Matrix d_weights;  ///< [tokens, top_k], if it has data.
  Matrix dy;         ///< As rows.
  Matrix down_bias;
  /// They receive each row's weight, and 1. Multiplied with those columns, a gradient's rows add up to a bias's.
  Matrix row_weights;
  Matrix ones;
};

}  // namespace tileweft::detail::moe
