#pragma once

#include <string_view>

#include "runtime/args/arguments.hpp"
#include "runtime/output.hpp"
#include "tileweft/gemm.hpp"

// Checks for the operations that have `gemm`'s epilogue. Their result has 2 or 3 dimensions, and errors call it
// `result_name`.

namespace tileweft::detail {

/// An input's batch dimension, if it has one, must be that of the result or 1.
void require_batch(const Arguments& arguments, std::string_view name, const Dims& input, std::string_view result_name,
                   const Dims& result);

/// Returns the bias as a matrix of `result`'s rows and columns.
Matrix check_bias(Arguments& arguments, const ConstTensor& bias, std::string_view name, const Matrix& result);

/// Checks the result, `c`, the bias and the activation. With gating, the bias is left to `check_fusions`.
Output check_output(Arguments& arguments, std::string_view result_name, const Tensor& result,
                    const GemmOptions& options);

/// The same, for a result that has already been checked.
Output check_addends(Arguments& arguments, std::string_view result_name, const Tensor& result,
                     const GemmOptions& options);

}  // namespace tileweft::detail
