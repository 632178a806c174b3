#pragma once

#include <span>

namespace tileweft::cli {

/// Runs this program again as each rank of a job, with the same arguments. Returns the status of the first that fails.
/// None outlives this process.
int spawn_ranks(int ranks, std::span<char*> arguments);

}  // namespace tileweft::cli
