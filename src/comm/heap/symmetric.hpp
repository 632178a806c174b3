#pragma once

#include "comm/state.hpp"

namespace tileweft::detail::comm {

/// Waits for `stream` and for the other ranks, and frees the symmetric memory that no rank holds.
void reclaim_symmetric(WorldState& world, Stream stream);

}  // namespace tileweft::detail::comm
