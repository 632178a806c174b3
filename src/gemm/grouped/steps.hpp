#pragma once

#include "gemm/grouped/choice.hpp"
#include "gemm/grouped/scratch.hpp"

// The grouped products as steps of a larger operation, on either back end.

namespace tileweft::detail::grouped {

/// Room for a list of groups with so many `rows` at most. With `tile_rows` of 0, it has no row tiles.
GroupList take_list(Scratch& scratch, int groups, std::int64_t rows, int tile_rows);

/// Fills a list from the groups' `ends`.
void list_groups(Scratch& scratch, const Matrix& ends, std::int64_t rows, const GroupList& list);

/// On a GPU.
void move_rows(const Scratch& scratch, const MoveParams& params, std::int64_t most_rows);

/// Whether a product whose rows are `sent` needs no memory for `d`.
bool sends_from_registers(const Weights& weights);

/// Whether `multiply` can apply such a gate to the product with these weights.
bool can_gate(const Queue& queue, const Weights& weights, Gating gating);

/// For a product whose result the next multiplies by these weights.
Handover handover_to(const Weights& next);

/// Writes the rows of `problem.d` that the list covers. Returns the `handover` for a product that follows at once.
Handover multiply(Scratch& scratch, GroupedProblem problem, const GroupList& list, const Load& load);

void multiply_along_rows(Scratch& scratch, WgradProblem problem, const GroupList& list);

}  // namespace tileweft::detail::grouped
