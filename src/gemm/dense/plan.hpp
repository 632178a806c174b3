#pragma once

#include <string>

#include "gemm/dense/choice.hpp"
#include "gemm/dense/problem.hpp"
#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::dense {

struct GemmPlan {
  std::string kernel;
  /// Whether the result is computed as its transpose, b * a^T.
  bool transposed = false;
  bool dependent = false;  ///< Whether it is launched with PDL.
  MainloopPlan mainloop{};
};

GemmShape shape_of(const GemmProblem& problem, int sms);

/// A pure function. The memory that the plan needs is added to `workspace`.
GemmPlan plan_gemm(const GemmProblem& problem, const GemmChoice& choice, const GpuModel& gpu, int sms,
                   WorkspaceLayout& workspace);

/// The best plan for the queue's device.
GemmPlan plan_gemm(const GemmProblem& problem, const Queue& queue, WorkspaceLayout& workspace);

/// Runs a plan. `workspace` is the start of the layout that it was made with.
void run_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace);

/// The kernel that `gemm` would choose.
std::string gemm_kernel_for(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options);

}  // namespace tileweft::detail::dense
