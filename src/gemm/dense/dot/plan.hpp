#pragma once

#include <optional>

#include "gemm/dense/problem.hpp"
#include "runtime/memory.hpp"

// A product with a few elements and a long K, as dot products. TMA would fetch such operands 128 bytes at a time.

namespace tileweft::detail::dense {

struct DotPlan {
  int slices;
  std::size_t partials_at;
};

/// Returns nothing if the problem is not of that kind. It is a pure function, and ignores any limit on SMs.
std::optional<DotPlan> plan_dot(const GemmProblem& problem, const GpuModel& gpu, WorkspaceLayout& workspace);

void run_dot(const Queue& queue, const DotPlan& plan, const GemmProblem& problem, std::byte* workspace);

}  // namespace tileweft::detail::dense
