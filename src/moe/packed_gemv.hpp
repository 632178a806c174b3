#pragma once

#include "gemm/grouped/scratch.hpp"
#include "moe/problem.hpp"

// The GEMVs for weights of 4 bits. The problem has from 1 to 32 slots for each token, whose rows are whole vectors.

namespace tileweft::detail::moe {

bool fits_packed_gemv(const ExpertsProblem& problem, const Queue& queue);
void run_packed_gemv(grouped::Scratch& scratch, const ExpertsProblem& problem, const Output& y);

}  // namespace tileweft::detail::moe
