#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/cli/comm/team.hpp"
#include "tools/cli/commands.hpp"
#include "tools/harness/comm/trace.hpp"

namespace tileweft::cli {

/// Where a GEMM runs. Without a world it is a plain `gemm` on the one device.
struct Placement {
  std::vector<Device> devices;
  harness::Sharding sharding;
  const Team* team;  ///< Null without a world.
  bool traces = false;
};

/// Seconds, from samples that alternate.
struct Overlap {
  double compute;        ///< The ranks' plain GEMMs, side by side.
  double communication;  ///< The same call with nothing to multiply.
  double unfused;
  std::optional<double> fused;  ///< Unless the world cannot fuse.
};

struct GemmRun {
  std::string kernel;
  std::optional<double> seconds;
  std::optional<Overlap> overlap;
  std::vector<harness::RankTrace> trace;
  harness::Verdict verdict;
};

/// Throws if the host or a GPU is too small, before anything is allocated.
void require_room(const harness::GemmSpec& spec, const Placement& placement, bool is_timed);

/// Runs, times and verifies the GEMM, and leaves the last result in `data.d`. Only rank 0's process has the verdict.
GemmRun run_and_time(const harness::GemmData& data, const Placement& placement, const GemmFlags& flags,
                     Progress& progress);

}  // namespace tileweft::cli
