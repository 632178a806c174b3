#pragma once

#include "attention/common/problem.hpp"

namespace tileweft::detail {

void attention_on_cpu(const AttentionProblem& problem, int threads);

}  // namespace tileweft::detail
