#pragma once

#include <string>

#include "gemm/dense/choice.hpp"
#include "gemm/dense/params.hpp"
#include "gemm/dense/problem.hpp"
#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::dense {

struct GemmPlan {
  std::string kernel;
  /// Whether the result is computed as its transpose, b * a^T.
  bool transposed = false;
  bool dependent = false;  ///< Whether it is launched with PDL.
  MainloopPlan mainloop{};
  std::optional<std::size_t> partials_at = std::nullopt;  ///< The workspace offset of stream-K's accumulators.

  [[nodiscard]] Grid grid() const { return {mainloop.grid().blocks, mainloop.grid().cluster_blocks, dependent}; }
};

/// A call whose arguments have been checked. Its plan is then made with its `workspace`.
struct GemmCall {
  GemmCall(std::string_view operation, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
           const GemmOptions& options, const Launch& launch);

  GemmProblem problem;
  Queue queue;
  WorkspaceLayout workspace;
  GemmPlan plan;
};

GemmShape shape_of(const GemmProblem& problem, int sms);

/// A pure function. The memory that the plan needs is added to `workspace`. With `only_k_major`, that includes a copy
/// of any MN-major operand.
GemmPlan plan_gemm(const GemmProblem& problem, const GemmChoice& choice, const GpuModel& gpu, int sms,
                   WorkspaceLayout& workspace, bool only_k_major = false);

/// The best plan for the queue's device.
GemmPlan plan_gemm(const GemmProblem& problem, const Queue& queue, WorkspaceLayout& workspace);

/// Plans a call on a GPU for a persistent kernel that has only one tile, of 128 x `columns` with K-major operands. The
/// kernel's name starts with `prefix`. An empty output gets no plan.
void plan_for_tile(GemmCall& call, std::string_view prefix, int columns);

/// Enqueues the copies that a plan needs on a GPU, and returns its kernel's parameters. `workspace` is the start of the
/// layout that the plan was made with.
GemmParams set_up_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace);

/// Runs a plan, on any device.
void run_gemm(const Queue& queue, const GemmPlan& plan, const GemmProblem& problem, std::byte* workspace);

/// The kernel that `gemm` would choose.
std::string gemm_kernel_for(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options);

}  // namespace tileweft::detail::dense
