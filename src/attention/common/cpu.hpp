#pragma once

#include "attention/common/problem.hpp"

namespace tileweft::detail::attention {

void attention_on_cpu(const AttentionProblem& problem, int threads);

}  // namespace tileweft::detail::attention
