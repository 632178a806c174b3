#pragma once

#include "moe/problem.hpp"
#include "moe/rows.hpp"
#include "moe/sort.hpp"

namespace tileweft::detail::moe {

/// The height of the row tiles that suits both GEMMs.
int tile_rows_for(const Scratch& scratch, const ExpertsProblem& problem);

/// The parameters for gating `factors` into a new matrix.
GateRowsParams gating_of(Scratch& scratch, const ExpertsProblem& problem, const Sorting& sorting,
                         const Matrix& factors);

/// For tokens that belong to other GPUs; see `GroupedProblem`.
struct Travel {
  grouped::FarRows fetched = {};
  int* arrived = nullptr;
  grouped::FarRows sent = {};
};

/// Both GEMMs and the gating between them. `results` gets a row for each sorted slot.
void multiply_rows(Scratch& scratch, const ExpertsProblem& problem, const Sorting& sorting, const Matrix& results,
                   const Travel& travel = {});

/// The whole forward pass, on either back end.
void run_experts(Scratch& scratch, const ExpertsProblem& problem, const Output& y);

}  // namespace tileweft::detail::moe
