#pragma once

#include "gemm/grouped/scratch.hpp"
#include "moe/row_params.hpp"

// Runs the steps between the GEMMs, on either back end. A rehearsal skips them.

namespace tileweft::detail::moe {

void run_step(const grouped::Scratch& scratch, const SpreadParams& params);
void run_step(const grouped::Scratch& scratch, CombineParams params);
void run_step(const grouped::Scratch& scratch, const GateRowsParams& params);
void run_step(const grouped::Scratch& scratch, const GateGradientParams& params);

}  // namespace tileweft::detail::moe
