#include <fmt/format.h>

#include <atomic>
#include <chrono>

#include "comm/heap/host_meeting.hpp"
#include "tools/cli/comm/doctor.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/comm/stress.hpp"

namespace tileweft::cli {
namespace {

using namespace std::chrono_literals;

struct Part {
  std::string name;
  std::string unit;
  std::chrono::seconds time;  ///< After which no further round begins.
  std::function<int()> round_units;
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

/// All ranks get one answer. Processes that share a GPU take turns on it, milliseconds at a time.
bool is_quick(const World& world) {
  const detail::comm::WorldState& state = detail::comm::WorldState::of(world);
  const char takes_turns = state.shares_gpu && !state.shares_context ? 1 : 0;
  return world.device().is_cuda() && std::ranges::count(gather_on_host(state, takes_turns), 1) == 0;
}

/// Rank 0's clock decides for all.
void run_part(World& world, Part& part, const CommonFlags& common) {
  const auto end = std::chrono::steady_clock::now() + part.time;
  for (int round = 0;; ++round) {
    const harness::Verdict verdict = part.round(world, common.seed + round);
    if (world.rank() == 0) {
      part.verdict.add(verdict);
      part.units += part.round_units();
    }
    const char is_over = round + 1 >= common.iterations || std::chrono::steady_clock::now() > end ? 1 : 0;
    if (gather_on_host(detail::comm::WorldState::of(world), is_over).front() != 0) return;
  }
}

}  // namespace

harness::Verdict add_selftest(Report& report, const Team& team, const CommonFlags& common) {
  const Device device = team.devices().front();
  std::atomic<int> calls = 0;
  const int size = device.is_cuda() ? 1000 : 200;
  const auto one = [] { return 1; };
  std::vector<Part> parts{
      {"collective", "calls", 12s, [&] { return calls.load(); },
       [&](World& world, std::uint64_t seed) { return harness::stress_collectives(world, {calls.load(), seed}); }},
      {"schedules", "rounds of the strategies", 8s, one,
       [&](World& world, std::uint64_t seed) { return harness::stress_schedules(world, size, seed); }},
      {"remote", "rounds of the patterns", 5s, one, stress_remote}};
  Progress progress;
  team.run(2 * harness::stress_heap_bytes, [&](World& world) {
    calls = is_quick(world) ? 5000 : 100;
    for (Part& part : parts) {
      if (part.name == "remote" && world.transport() == Transport::nccl) continue;
      if (world.rank() == 0) progress.show("stressing: " + part.name);
      run_part(world, part, common);
    }
  });
  progress.show("");

  team.describe_in(report);
  harness::Verdict verdict;
  for (const Part& part : parts) {
    report.add(part.name, fmt::format("{} {}: {}", part.units, part.unit, part.verdict.passed() ? "right" : "WRONG"),
               {{part.name, {{"count", part.units}, {"wrong", part.verdict.wrong}}}});
    verdict.add(part.verdict);
  }
  return verdict;
}

int run_selftest(const Team& team, const CommonFlags& common) {
  Report report;
  report.add("selftest", "every collective, schedule and pattern of remote access", {{"command", "selftest"}});
  const harness::Verdict verdict = add_selftest(report, team, common);
  return team.has(0) ? conclude(report, verdict, common.json) : exit_verified;
}

}  // namespace tileweft::cli
