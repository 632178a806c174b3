#pragma once

#include <optional>

#include "conv/depthwise_params.hpp"
#include "conv/problem.hpp"

namespace tileweft::detail::conv {

/// The plan of the depthwise kernel, if that kernel suits the layer. The GEMM would keep only one result in 64, so
/// common depthwise layers do without tensor cores. It is a pure function, and `sms` never decides whether it returns a
/// plan.
std::optional<DepthwiseWork> depthwise_work_of(const WgradProblem& problem, int sms);

}  // namespace tileweft::detail::conv
