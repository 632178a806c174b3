#pragma once

#include "tools/cli/commands.hpp"
#include "tools/cli/inputs.hpp"
#include "tools/harness/attention/attention_data.hpp"

namespace tileweft::cli {

/// Of sequences whose lengths are from half of `mean` to one and a half times it.
std::vector<int> random_starts(std::int64_t batch, std::int64_t mean, std::uint64_t seed);

/// Settles the problem from the flags and the inputs, which must agree, without copying a large tensor.
harness::AttentionSpec describe_attention(const AttentionFlags& flags, const Inputs& inputs, DeviceKind kind);

}  // namespace tileweft::cli
