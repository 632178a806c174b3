#pragma once

#include "cli/commands.hpp"
#include "cli/inputs.hpp"
#include "harness/attention_data.hpp"

namespace tileweft::cli {

/// Settles the problem from the flags and the inputs, which must agree, without copying a large tensor.
harness::AttentionSpec describe_attention(const AttentionFlags& flags, const Inputs& inputs, DeviceKind kind);

}  // namespace tileweft::cli
