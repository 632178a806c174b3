#pragma once

#include "harness/verdict.hpp"
#include "tileweft/world.hpp"

namespace tileweft::harness {

/// That of all ranks' outputs, on every rank.
Verdict share_verdict(const World& world, const Verdict& own);

}  // namespace tileweft::harness
