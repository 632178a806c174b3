#pragma once

#include "tileweft/world.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

/// That of all ranks' outputs, on every rank.
Verdict share_verdict(const World& world, const Verdict& own);

}  // namespace tileweft::harness
