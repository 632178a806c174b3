#pragma once

#include <optional>

#include "gemm/dense/plan.hpp"

// The dense GEMM with a gated activation as its epilogue.

namespace tileweft::detail::dense {

/// Returns nothing unless the problem is gated, and that is quicker than a plain GEMM and the gate kernel. A limit on
/// SMs does not change whether it does.
std::optional<GemmPlan> plan_gated(const GemmProblem& problem, const Queue& queue, WorkspaceLayout& workspace);

void run_gated(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace);

}  // namespace tileweft::detail::dense
