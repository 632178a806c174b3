#pragma once

#include "comm/state.hpp"

namespace tileweft::detail::comm {

/// Meets the other ranks, once `stream` has finished, and frees the symmetric memory that none holds.
void reclaim_symmetric(WorldState& world, Stream stream);

}  // namespace tileweft::detail::comm
