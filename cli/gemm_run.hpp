#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "cli/team.hpp"

namespace tileweft::cli {

/// Where a GEMM runs. Without a world it is a plain `gemm` on the one device.
struct Placement {
  std::vector<Device> devices;
  harness::Sharding sharding;
  const Team* team;  ///< Null without a world.
};

struct GemmRun {
  std::string kernel;
  std::optional<double> seconds;
};

/// Throws if the host or a GPU is too small, before anything is allocated.
void require_room(const harness::GemmSpec& spec, const Placement& placement);

/// Runs and times the GEMM, and leaves the last result in `data.d`.
GemmRun run_and_time(const harness::GemmData& data, const Placement& placement, const GemmFlags& flags,
                     Progress& progress);

}  // namespace tileweft::cli
