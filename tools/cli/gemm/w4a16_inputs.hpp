#pragma once

#include "tools/cli/commands.hpp"

namespace tileweft::cli {

struct W4a16Inputs {
  QuantizedWeight weight;
  harness::GemmData data;
};

/// From the checkpoint, the input files or the seed. It prints the weight's warnings, and throws if the host or
/// `device` is too small.
W4a16Inputs load_w4a16(const W4a16Flags& flags, Device device);

}  // namespace tileweft::cli
