#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "tools/cli/commands.hpp"
#include "tools/cli/report.hpp"
#include "tools/harness/timing.hpp"
#include "tools/harness/verdict.hpp"

// What every command does once its operation is ready to run.

namespace tileweft::cli {

/// A stream and a workspace, for an operation on one device.
struct Scratchpad {
  Scratchpad(Device device, std::size_t bytes)
      : stream(device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr),
        memory(detail::allocate(device, bytes)),
        bytes(bytes) {}

  [[nodiscard]] Launch launch() const { return {stream.get(), {memory.get(), bytes}}; }

  std::shared_ptr<CUstream_st> stream;
  detail::Memory memory;
  std::size_t bytes;
};

struct MeasureHooks {
  /// Fills the first copy's outputs with NaN, so that what is verified is what was timed.
  std::function<void()> poison;
  std::function<void()> after_sample = [] {};
};

/// The median seconds for one call. With no iterations, it only enqueues one.
std::optional<double> measure(const harness::Workload& workload, const MeasureHooks& hooks, const CommonFlags& flags,
                              Progress& progress);

/// The same for several, whose samples alternate. The first is run last, and alone if there are no iterations.
std::vector<double> measure_in_turn(std::span<const harness::Workload> workloads, const MeasureHooks& hooks,
                                    const CommonFlags& flags, Progress& progress);

/// The first line of a matrix product's report.
void add_product(Report& report, const char* command, const harness::GemmSpec& spec);

/// `ranks` is unset outside a world.
void add_speed(Report& report, double seconds, double flops, double bytes, std::optional<int> ranks = std::nullopt);

/// Adds the verdict, prints the report, and returns the exit status.
int conclude(Report& report, const harness::Verdict& verdict, bool as_json);

}  // namespace tileweft::cli
