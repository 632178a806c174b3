#pragma once

#include <optional>

#include "gemm/dense/direct_params.hpp"
#include "gemm/dense/problem.hpp"
#include "runtime/device.hpp"

namespace tileweft::detail::dense {

struct DirectChoice {
  DirectForm form;
  bool transposed;  ///< Whether the result is computed as its transpose, b * a^T.
  int splits_log2;
};

/// The direct kernel's best choice, if that beats the GEMM kernel. It is a pure function. It ignores any limit on SMs,
/// so that the workspace that a call needs does not depend on one.
std::optional<DirectChoice> choose_direct(const GemmProblem& problem, const GpuModel& gpu);

void run_direct(const Queue& queue, const DirectChoice& choice, const GemmProblem& problem);

}  // namespace tileweft::detail::dense
