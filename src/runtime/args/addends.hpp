#pragma once

#include <string_view>

#include "runtime/args/arguments.hpp"
#include "runtime/output.hpp"
#include "tileweft/gemm.hpp"

// What the families that end as `gemm` does check alike. Their result, of 2 or 3 dimensions, is called `result_name`.

namespace tileweft::detail {

/// An input's batch dimension, if it has one, must be that of the result or 1.
void require_batch(const Arguments& arguments, std::string_view name, const Dims& input, std::string_view result_name,
                   const Dims& result);

/// Checks the result, `c` and the bias.
Output check_output(Arguments& arguments, std::string_view result_name, const Tensor& result,
                    const GemmOptions& options);

/// The same for a result that has been checked.
Output check_addends(Arguments& arguments, std::string_view result_name, const Tensor& result,
                     const GemmOptions& options);

}  // namespace tileweft::detail
