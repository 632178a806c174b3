#pragma once

#include <optional>
#include <string>
#include <variant>

#include "conv/choice.hpp"
#include "conv/depthwise_params.hpp"
#include "conv/operands.hpp"
#include "gemm/dense/plan.hpp"

namespace tileweft::detail::conv {

struct WgradPlan {
  std::string kernel;
  WgradChoice choice;
  WgradOperands operands;
  std::variant<Schedule, DepthwiseWork, dense::GemmPlan> work;
  Matrix partials;
  /// dw and c as the kernel's result, [bundles, filters, weights], if they can be viewed so.
  std::optional<Output> output;
  bool stores_output;       ///< Whether the GEMM stores `output` itself, through the standard epilogue.
  bool streams_past_cache;  ///< Whether the inputs overflow L2, and memory sets the pace.
  std::size_t x_at;
  std::size_t dy_at;
  std::size_t partials_at;
};

WgradShape shape_of(const WgradProblem& problem, int sms, Tier tier);

/// Plans the GEMM path. It is a pure function. The memory that the plan needs is added to `workspace`.
WgradPlan plan_wgrad(const WgradProblem& problem, const WgradChoice& choice, int sms, Tier tier,
                     WorkspaceLayout& workspace);

/// The best plan for the queue's GPU.
WgradPlan plan_wgrad(const WgradProblem& problem, const Queue& queue, WorkspaceLayout& workspace);

/// Runs a plan. `workspace` is the start of the layout that it was made with.
void run_wgrad(const Queue& queue, const WgradPlan& plan, const WgradProblem& problem, std::byte* workspace);

/// The kernel that `conv2d_wgrad` would choose, and its slices.
std::pair<std::string, int> wgrad_kernel_for(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                             const WgradOptions& options);

}  // namespace tileweft::detail::conv
