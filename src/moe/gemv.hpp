#pragma once

#include "gemm/grouped/scratch.hpp"
#include "moe/problem.hpp"

// For so few tokens that their slots seldom share an expert: two kernels, with no sort before them and no sum after.

namespace tileweft::detail::moe {

bool suits_gemv(const ExpertsProblem& problem, const Queue& queue);

void run_gemv(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y);

}  // namespace tileweft::detail::moe
