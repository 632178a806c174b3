#pragma once

#include "conv/problem.hpp"

namespace tileweft::detail::conv {

void wgrad_on_cpu(const WgradProblem& problem, int threads);

}  // namespace tileweft::detail::conv
