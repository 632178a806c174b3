#pragma once

#include <vector>

#include "tools/cli/commands.hpp"
#include "tools/cli/inputs.hpp"
#include "tools/harness/conv/wgrad_data.hpp"

namespace tileweft::cli {

/// Sizes and types come from the inputs and the flags, which must agree, or else suit `kind`.
harness::WgradSpec describe_wgrad(const WgradFlags& flags, const Inputs& inputs, DeviceKind kind);

/// The flags of each run of `--benchmark`: every layer at one batch, and then at the other.
std::vector<WgradFlags> benchmark_runs(const WgradFlags& flags);

inline constexpr int benchmark_layers = 22;

}  // namespace tileweft::cli
