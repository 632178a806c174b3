#pragma once

#include "gemm/dense/problem.hpp"

namespace tileweft::detail::dense {

/// The result does not depend on `threads`: each tile is summed by one of them, in order of K.
void gemm_on_cpu(const GemmProblem& problem, int threads);

}  // namespace tileweft::detail::dense
