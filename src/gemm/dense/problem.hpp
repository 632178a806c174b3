#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "gemm/common/fusions.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/output.hpp"
#include "tileweft/gemm.hpp"

namespace tileweft::detail::dense {

/// output = activation(alpha * a * b^T + the output's addends).
struct GemmProblem {
  Matrix a;
  Matrix b;
  float alpha = 1;
  Output output;
  Activation activation = Activation::none;
  Fusions fusions = {};

  [[nodiscard]] const Matrix& d() const { return output.matrix; }

  /// The same product, as d^T = b * a^T.
  [[nodiscard]] GemmProblem transposed() const { return {b, a, alpha, output.transposed(), activation}; }
};

/// Makes the checks that every kind of GEMM shares. It leaves out how M, N and K relate, which depends on the sharding.
/// If `own_part` is given, the output is the part of `d` that it returns.
GemmProblem check_tensors(Arguments& arguments, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                          const GemmOptions& options, const std::function<Tensor()>& own_part = nullptr);
/// As `check_tensors`, and also checks that `a` and `b` have the same K.
GemmProblem check_operands(Arguments& arguments, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                           const GemmOptions& options, const std::function<Tensor()>& own_part = nullptr);

/// Throws if `a` is i8, and the sum of its products over `ranks` ranks could overflow i32.
void require_exact_sums(const Arguments& arguments, const Matrix& a, int ranks = 1);
/// Throws unless `d` has a row for each row of `a`.
void require_rows_match(const Arguments& arguments, const GemmProblem& problem);
/// Throws unless `d` has a column for each row of `b`, or with gating for each pair of rows.
void require_columns_match(const Arguments& arguments, const GemmProblem& problem);
/// Throws unless one launch can number the tiles of such a result.
void require_few_tiles(const Arguments& arguments, std::int64_t batches, std::int64_t rows, std::int64_t columns);

}  // namespace tileweft::detail::dense
