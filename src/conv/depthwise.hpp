#pragma once

#include <optional>

#include "conv/depthwise_params.hpp"
#include "conv/problem.hpp"

namespace tileweft::detail::conv {

/// A depthwise layer would use one sum in 64 of the GEMM's, so the common ones do without tensor cores. It is a pure
/// function, and whether it gives anything does not depend on `sms`.
std::optional<DepthwiseWork> depthwise_work_of(const WgradProblem& problem, int sms);

}  // namespace tileweft::detail::conv
