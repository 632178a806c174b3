#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tileweft/tensor.hpp"

namespace tileweft::cli {

/// A usable device for each rank, as `--device` asks. Without a count: one rank for each GPU, and at least two.
std::vector<Device> choose_devices(const std::string& flag, std::optional<int> ranks);

/// Such as "cuda:0 (NVIDIA H100 80GB HBM3)".
std::string describe(Device device);

/// Throws if `device` plainly cannot hold so much. The host would otherwise agree, then kill the process.
void require_memory(Device device, double bytes);

}  // namespace tileweft::cli
