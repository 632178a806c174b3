#include <fmt/format.h>

#include <chrono>

#include "comm/heap/host_meeting.hpp"
#include "tools/cli/comm/team.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/comm/stress.hpp"

namespace tileweft::cli {
namespace {

using namespace std::chrono_literals;

struct Part {
  std::string name;
  std::string unit;
  std::chrono::seconds time;  ///< After which no further round begins.
  int round_units;
  std::function<harness::Verdict(World&, std::uint64_t seed)> round;
  int units = 0;
  harness::Verdict verdict = {};
};

harness::Verdict stress_remote(World& world, std::uint64_t seed) {
  harness::Verdict verdict;

  for (const auto& [name, pattern] : pattern_names()) {
    if (needs_atomics(pattern) && !world.device_handle().has_atomics) continue;
    verdict.add(harness::run_remote(world, {pattern, 1 << 20, static_cast<harness::Addend>(seed % 5)}).verdict);
  }
  return verdict;
}

/// Rank 0's clock decides for all.
void run_part(World& world, Part& part, const CommonFlags& common) {
  const auto end = std::chrono::steady_clock::now() + part.time;
  for (int round = 0;; ++round) {
    const harness::Verdict verdict = part.round(world, common.seed + round);
    if (world.rank() == 0) {
      part.verdict.add(verdict);
      part.units += part.round_units;
    }
    const char is_over = round + 1 >= common.iterations || std::chrono::steady_clock::now() > end ? 1 : 0;
    if (gather_on_host(detail::comm::WorldState::of(world), is_over).front() != 0) return;
  }
}

}  // namespace

int run_selftest(const Team& team, const CommonFlags& common) {
  const Device device = team.devices().front();
  // Processes that share a GPU take turns on it, milliseconds at a time.
  const bool is_quick = device.is_cuda() && (!team.is_launched() || std::ranges::count(team.devices(), device) == 1);
  const int calls = is_quick ? 5000 : 100;
  const int size = device.is_cuda() ? 1000 : 200;
  std::vector<Part> parts{
      {"collective", "calls", 12s, calls,
       [&](World& world, std::uint64_t seed) { return harness::stress_collectives(world, {calls, seed}); }},
      {"schedules", "rounds of the strategies", 8s, 1,
       [&](World& world, std::uint64_t seed) { return harness::stress_schedules(world, size, seed); }},
      {"remote", "rounds of the patterns", 5s, 1, stress_remote}};
  Progress progress;
  team.run(2 * harness::stress_heap_bytes, [&](World& world) {
    for (Part& part : parts) {
      if (part.name == "remote" && world.transport() == Transport::nccl) continue;
      if (world.rank() == 0) progress.show("stressing: " + part.name);
      run_part(world, part, common);
    }
  });
  progress.show("");
  if (!team.has(0)) return exit_verified;

  Report report;
  report.add("selftest", "every collective, schedule and pattern of remote access", {{"command", "selftest"}});
  team.describe_in(report);
  harness::Verdict verdict;
  for (const Part& part : parts) {
    report.add(part.name, fmt::format("{} {}: {}", part.units, part.unit, part.verdict.passed() ? "right" : "WRONG"),
               {{part.name, {{"count", part.units}, {"wrong", part.verdict.wrong}}}});
    verdict.add(part.verdict);
  }
  return conclude(report, verdict, common.json);
}

}  // namespace tileweft::cli
