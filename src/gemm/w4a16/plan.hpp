#pragma once

#include <optional>
#include <string>

#include "gemm/w4a16/choice.hpp"
#include "gemm/w4a16/problem.hpp"

namespace tileweft::detail::w4a16 {

struct W4Plan {
  std::string kernel;
  W4Form form;
  W4Shape shape;
  std::optional<Work> work;  ///< Unset for the GEMV.
  /// The workspace offset of a copy of x, if x is gathered or TMA cannot read it in place.
  std::optional<std::size_t> x_at;
  std::size_t partials_at;
};

W4Shape shape_of(const W4Problem& problem, int sms);

/// The layout of that copy of x, without an address.
Matrix staged_x(const W4Problem& problem);

/// A pure function. Reserves the plan's workspace in `workspace`.
W4Plan plan_w4a16(const W4Problem& problem, const W4Choice& choice, int sms, WorkspaceLayout& workspace);

/// Whether the plan for this queue applies the problem's norm. Otherwise it must be taken out of the problem first.
bool can_fuse_norm(const W4Problem& problem, const Queue& queue);

/// The best plan for the queue's GPU. The output must not be empty.
W4Plan plan_w4a16(const W4Problem& problem, const Queue& queue, WorkspaceLayout& workspace);

/// Runs a plan. `workspace` is the memory for the `WorkspaceLayout` that the plan was made with.
void run_w4a16(const Queue& queue, const W4Plan& plan, const W4Problem& problem, std::byte* workspace);

/// The kernel that `w4a16_gemm` would choose.
std::string w4a16_kernel_for(const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                             const GemmOptions& options);

}  // namespace tileweft::detail::w4a16
