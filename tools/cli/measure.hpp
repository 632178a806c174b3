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

/// How many copies of a problem of so many bytes the calls rotate over.
int copy_count(Device device, double bytes, const CommonFlags& flags);

/// The median seconds for one call. With no iterations, it only enqueues one. `poison` fills the first copy's outputs
/// with NaN, so that what is verified is what was timed.
std::optional<double> measure(const harness::Workload& workload, const std::function<void()>& poison,
                              const CommonFlags& flags, Progress& progress);

/// The same for several, whose samples alternate. The first is run last, and alone if there are no iterations.
std::vector<double> measure_in_turn(std::span<const harness::Workload> workloads, const std::function<void()>& poison,
                                    const CommonFlags& flags, Progress& progress);

/// Measures the copies of an operation on one device, and leaves the last result in `host`.
template <class Placed, class Data>
std::optional<double> measure_copies(const std::vector<Placed>& copies, const Data& host, Device device,
                                     const CommonFlags& flags, Progress& progress) {
  const Placed& first = copies.front();
  const std::size_t bytes = first.workspace_bytes();
  const auto stream = device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr;
  const detail::Memory workspace = detail::allocate(device, bytes);
  const auto enqueue = [&](int copy) { copies[copy].run({stream.get(), {workspace.get(), bytes}}); };
  const auto poison = [&] { first.poison(stream.get()); };
  const std::optional<double> seconds =
      measure({device, stream.get(), static_cast<int>(copies.size()), enqueue}, poison, flags, progress);
  first.collect(host, stream.get());
  return seconds;
}

/// The first line of a matrix product's report.
void add_product(Report& report, const char* command, const harness::GemmSpec& spec);

void add_device(Report& report, Device device);

/// `ranks` is unset outside a world.
void add_speed(Report& report, double seconds, double flops, double bytes, std::optional<int> ranks = std::nullopt);

/// Adds the verdict, prints the report, and returns the exit status.
int conclude(Report& report, const harness::Verdict& verdict, bool as_json);

}  // namespace tileweft::cli
