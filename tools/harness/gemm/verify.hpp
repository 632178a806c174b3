#pragma once

#include "tools/harness/gemm/sharding.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

/// Compares `data.d` with the fp64 reference.
Verdict verify(const GemmData& data, const Sharding& sharding = {}, const VerifyOptions& options = {});

}  // namespace tileweft::harness
