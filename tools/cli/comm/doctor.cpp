// One report on a job's machines. A part that fails is reported too, since that is when a report is most needed.

#include "tools/cli/comm/doctor.hpp"

#include <fmt/ranges.h>

#include <map>

#include "comm/bootstrap/build.hpp"
#include "comm/bootstrap/rounds.hpp"
#include "comm/heap/host_meeting.hpp"
#include "runtime/driver/nccl.hpp"
#include "runtime/text.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/comm/rivals.hpp"

namespace tileweft::cli {
namespace {

using detail::comm::Path;
using detail::comm::WorldState;

void add_versions(Report& report) {
  const std::string_view build = detail::comm::name_of_build();
  report.add("tileweft", build, {{"command", "doctor"}, {"build", build}});
  const auto [driver, runtime] = detail::driver::versions();
  const auto cuda = [](int number) {
    return number == 0 ? "none" : fmt::format("{}.{}", number / 1000, number % 1000 / 10);
  };
  report.add("cuda", fmt::format("driver {}, runtime {}", cuda(driver), cuda(runtime)),
             {{"cuda_driver", cuda(driver)}, {"cuda_runtime", cuda(runtime)}});
  for (const auto& [name, find] :
       {std::pair{"nccl", &detail::driver::nccl_version}, {"cublas", &harness::cublas_version}}) {
    try {
      const int number = find();
      const std::string version = fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
      report.add(name, version, {{name, version}});
    } catch (const Error& error) {
      report.add(name, error.what(), {{name, nullptr}});
    }
  }
}

/// The clusters of 3 to 8 blocks that this card holds, if they are not what plans expect. That costs some speed.
std::string odd_clusters_of(Device device) {
  if (!device.is_cuda() || !detail::model_of(device.index).capabilities().has_clusters) return "";
  const detail::GpuModel& model = detail::model_of(device.index);
  const detail::Kernel& kernel = detail::find_kernel("gemm_sm90_128x256_bf16_k_k");
  std::array held = model.clusters;
  for (int size = 3; size <= detail::max_cluster_blocks; ++size)
    held.at(size) = detail::driver::resident_clusters(device.index, kernel, size);
  if (held == model.clusters) return "";
  return fmt::format("; it holds {} clusters of 3 to 8 blocks, where plans expect {}",
                     fmt::join(std::span(held).subspan(3), " "), fmt::join(std::span(model.clusters).subspan(3), " "));
}

/// Machines and processes are numbered by their first ranks' order.
void add_members(Report& report, const WorldState& world) {
  struct Member {
    detail::driver::Host host;
    std::array<char, 200> device;
  };
  const std::string device = describe(world.device) + odd_clusters_of(world.device);
  const std::vector members = gather_on_host(
      world, Member{detail::comm::introduce(world.rank, world.device, {}).host, detail::comm::clipped<200>(device)});
  std::map<std::uint64_t, std::size_t> machines;
  std::map<std::uint64_t, std::size_t> processes;
  Report::Json rows = Report::Json::array();
  for (const auto& [host, text] : members) {
    const std::size_t machine = machines.try_emplace(host.machine, machines.size()).first->second;
    const std::size_t process = processes.try_emplace(host.process, processes.size()).first->second;
    report.add(fmt::format("rank {}", rows.size()),
               fmt::format("machine {}, process {}, {}", machine, process, text.data()));
    rows.push_back({{"machine", machine}, {"process", process}, {"device", text.data()}});
  }
  report.add_facts({{"members", rows}});
}

/// `domain_size` is 0 if the peers are in the rank's domain.
std::string reason_for(const Path& path, int rank, Range peers, int domain_size) {
  const std::string named = peers.size() == 1 ? fmt::format("rank {}", peers.begin)
                                              : fmt::format("ranks {} to {}", peers.begin, peers.end - 1);
  std::string reason = fmt::format("rank {} {}", rank, path.text(named));
  if (domain_size == 0 || !path.may_map()) return reason;
  return fmt::format("{}, but only runs of {} ranks all map each other", reason, domain_size);
}

/// A line for each run of ranks that one rank reaches in one way, for one reason.
void add_paths(Report& report, const WorldState& world) {
  std::vector<Path> all(world.paths.size() * world.size);
  meet_on_host(world, std::as_bytes(std::span(world.paths)), std::as_writable_bytes(std::span(all)));
  Report::Json rows = Report::Json::array();
  for (int from = 0; from < world.size; ++from) {
    const auto path_to = [&](int peer) {
      return std::pair(all[from * world.size + peer], peer / world.domain_size == from / world.domain_size);
    };
    for (int first = 0, last = 0; first < world.size; first = ++last) {
      if (first == from) continue;
      while (last + 1 < world.size && last + 1 != from && path_to(last + 1) == path_to(first)) ++last;
      const auto [path, is_mapped] = path_to(first);
      const std::string why = reason_for(path, from, {first, last + 1}, is_mapped ? 0 : world.domain_size);
      report.add(rows.empty() ? "paths" : "", fmt::format("{:<8}{}", is_mapped ? "memory" : "NCCL", why));
      rows.push_back({{"from", from}, {"to", {first, last}}, {"way", is_mapped ? "memory" : "nccl"}, {"why", why}});
    }
  }
  report.add_facts({{"paths", rows}, {"domain_size", world.domain_size}, {"has_atomics", world.has_atomics}});
}

}  // namespace

int run_doctor(const Team& team, const CommonFlags& common) {
  Report report;
  add_versions(report);
  add_gpus(report);
  harness::Verdict verdict;
  try {
    team.run(0, [&](World& world) {
      Report ignored;
      add_members(world.rank() == 0 ? report : ignored, WorldState::of(world));
      add_paths(world.rank() == 0 ? report : ignored, WorldState::of(world));
    });
    verdict.add(add_selftest(report, team, common));
    // The rivals have no deadline.
    if (team.has(0) && !common.json) report.print_lines_so_far();
    if (team.devices().front().is_cuda() && common.iterations > 0) verdict.add(add_benchmark(report, team, common));
  } catch (const Error& error) {
    report.add("FAILED", error.what(), {{"verified", false}, {"error", error.what()}});
    if (team.has(0)) report.print(common.json);
    detail::fail(ErrorKind::world_failed, "{}", error.what());
  }
  return team.has(0) ? conclude(report, verdict, common.json) : exit_verified;
}

}  // namespace tileweft::cli
