#pragma once

#include <span>

#include "tools/harness/gemm/placed_gemm.hpp"
#include "tools/harness/verdict.hpp"

// Both of these leave the result in `data.d`. Where every rank has all of it, they must have the same bits, or if the
// sums are atomic, each must be right.

namespace tileweft::harness {

/// For ranks of this process, once they have run.
Verdict verify_ranks(const GemmData& data, const Sharding& sharding, std::span<const PlacedGemm> ranks,
                     const VerifyOptions& options = {});

/// For every rank of a world to call, each with its own `data`. Only `judge` is given the verdict.
Verdict verify_in_world(World& world, const GemmData& data, const Sharding& sharding, const PlacedGemm& own,
                        const VerifyOptions& options = {}, int judge = 0);

}  // namespace tileweft::harness
