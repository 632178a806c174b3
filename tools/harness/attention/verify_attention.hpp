#pragma once

#include "tools/harness/attention/attention_data.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

/// Compares `data.o` and `data.lse` with the fp64 reference.
Verdict verify(const AttentionData& data, const VerifyOptions& options = {});

}  // namespace tileweft::harness
