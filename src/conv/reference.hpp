#pragma once

#include "conv/problem.hpp"

// The definition of a weight gradient, as a GEMM: weight j of a filter is the sum over pixels of its term of dy times
// its term of x. All tensors are on the host.

namespace tileweft::detail::conv {

/// Each writes the terms of some pixels, which are counted through the positions of all images.
void dy_terms(const WgradProblem& problem, int filter, Range pixels, float* terms);
void x_terms(const WgradProblem& problem, int group, int weight, Range pixels, float* terms);

/// Where a filter's weight lies in dw or c.
std::byte* weight_at(const Stack& weights, int filter, int weight);

}  // namespace tileweft::detail::conv
