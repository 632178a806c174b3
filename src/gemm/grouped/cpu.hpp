#pragma once

#include "gemm/grouped/problem.hpp"

// On the CPU, a list has one more entry after its groups: the rows that get zeros, or under invalid ends NaN.

namespace tileweft::detail::grouped {

void list_on_cpu(const ListParams& params);

/// It does not gate.
void multiply_on_cpu(const GroupedProblem& problem, const GroupList& list, int threads);

void multiply_along_rows_on_cpu(const WgradProblem& problem, const GroupList& list, int threads);

}  // namespace tileweft::detail::grouped
