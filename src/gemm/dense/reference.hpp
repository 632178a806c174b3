#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gemm/dense/problem.hpp"

// The definition of a GEMM, in fp64, one output at a time. All matrices are on the host.

namespace tileweft::detail::dense {

/// What an output should be before its last rounding, and how far from that fp32 arithmetic may land.
struct Expected {
  double value;
  double tolerance;
  double typical;  ///< The size that its products would sum to with random signs.
};

/// How K is cut between ranks, whose partial products are rounded to `partial_dtype` before they are summed.
struct KSplit {
  std::vector<Range> shards;
  DType partial_dtype = DType::f32;
  bool is_in_order = true;  ///< Whether the partial products are summed in rank order.
};

double activated(Activation activation, double x);

/// One row of an operand, as it is or rounded to TF32.
std::vector<float> reference_row(const Matrix& operand, std::int64_t batch, std::int64_t row, bool as_tf32 = false);

/// The output at (`batch`, `row`, `column`), given the rows of a and b that it is made from.
Expected reference_output(const GemmProblem& problem, const KSplit& split, std::int64_t batch, std::int64_t row,
                          std::int64_t column, std::span<const float> a_row, std::span<const float> b_row);

}  // namespace tileweft::detail::dense
