#pragma once

#include <optional>

#include "gemm/dense/gemv/params.hpp"
#include "gemm/dense/problem.hpp"
#include "runtime/device.hpp"

// The dense GEMM for a few tokens within a model's layers, where it hides its start, its norm and its gating.

namespace tileweft::detail::dense {

struct GemvPlan {
  std::string kernel;
  Grid grid;
  GemvParams params;
};

/// Returns nothing unless the kernel suits the problem and all its fusions. The output must not be empty.
std::optional<GemvPlan> plan_gemv(const GemmProblem& problem, const Queue& queue);

}  // namespace tileweft::detail::dense
