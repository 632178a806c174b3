#pragma once

#include <span>

#include "comm/bootstrap/rounds.hpp"
#include "comm/state.hpp"

namespace tileweft::detail::comm {

/// Makes this rank's segment, and maps those of its domain. All ranks of the world call it together, and get the same
/// result: false if any could not map a peer. That rank's `paths` then say so, and smaller domains may still work.
bool connect_domain(WorldState& state, std::span<const Member> members, const Rounds& rounds);

}  // namespace tileweft::detail::comm
