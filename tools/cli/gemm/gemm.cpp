#include <fmt/format.h>

#include <algorithm>

#include "distributed/common/route.hpp"
#include "runtime/text.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/gemm/gemm_inputs.hpp"
#include "tools/cli/gemm/gemm_run.hpp"
#include "tools/cli/measure.hpp"

namespace tileweft::cli {
namespace {

void add_ranks(Report& report, const harness::GemmSpec& spec, const harness::Sharding& sharding) {
  const std::string name = name_in(schedule_names(), sharding.schedule);
  const std::string_view strategy = detail::name_of(sharding.strategy);
  const std::size_t heap = sharding.heap_bytes(spec);
  report.add(
      "schedule",
      fmt::format("{} ({}), through a heap of {}", name, strategy, detail::bytes_text(static_cast<double>(heap))),
      {{"schedule", name}, {"strategy", strategy}, {"heap_bytes", heap}});
  const harness::Sharding::Part part = sharding.local_part(spec, 0);
  const std::array local{part.d.rows.size(), part.d.columns.size(), part.a.columns.size()};
  report.add("local", fmt::format("M={} N={} K={} on rank 0", local[0], local[1], local[2]),
             {{"local_m", local[0]}, {"local_n", local[1]}, {"local_k", local[2]}});
}

void add_overlap(Report& report, const Overlap& seconds) {
  const auto add = [&](const char* label, const char* key, double value, const std::string& words) {
    report.add(label, fmt::format("{:.4f} ms{}", value * 1e3, words), {{key, value * 1e3}});
  };
  const auto ratio = [&](double value) {
    return fmt::format(", {:.2f}x the longer of those", value / std::max(seconds.compute, seconds.communication));
  };
  add("alone", "compute_ms", seconds.compute, " to compute");
  add("", "communication_ms", seconds.communication, " to communicate");
  add("unfused", "unfused_ms", seconds.unfused, ratio(seconds.unfused));
  if (seconds.fused) add("fused", "fused_ms", *seconds.fused, ratio(*seconds.fused));
}

void write_trace(Report& report, const std::string& path, std::span<const harness::RankTrace> ranks) {
  const std::string text = trace_json(ranks);
  detail::write_whole_file(path, std::array{std::as_bytes(std::span(text))});
  std::size_t events = 0;
  std::size_t dropped = 0;
  for (const harness::RankTrace& rank : ranks) {
    events += rank.events.size();
    dropped += rank.dropped;
  }
  report.add("trace",
             fmt::format("{} events in {}{}", events, path,
                         dropped > 0 ? fmt::format(", and no room for the last {}", dropped) : ""),
             {{"trace_events", events}, {"trace_dropped", dropped}});
}

int run(const GemmFlags& flags, const Placement& placement, const std::optional<std::string>& trace = std::nullopt) {
  const Team* team = placement.team;
  const bool reports = team == nullptr || team->has(0);
  const Inputs inputs(flags.common.inputs, {"a", "b", "c", "bias"});
  const harness::GemmSpec spec = describe_gemm(flags, inputs, placement.devices.front().kind);
  if (flags.common.output) detail::require_writable(*flags.common.output);
  if (trace) detail::require_writable(*trace);
  require_room(spec, placement, flags.common.iterations > 0);

  Progress progress(reports);
  progress.show("preparing the data");
  const harness::GemmData data = load_gemm(spec, inputs);
  const GemmRun run = run_and_time(data, placement, flags, progress);
  if (!reports) return exit_verified;
  const harness::Verdict& verdict = run.verdict;
  if (verdict.passed() && flags.common.output) detail::write_safetensors(*flags.common.output, {{"d", data.d.view()}});
  progress.show("");

  Report report;
  add_product(report, team == nullptr ? "gemm" : "dist-gemm", spec);
  if (team == nullptr) {
    add_device(report, placement.devices.front());
  } else {
    team->describe_in(report);
    add_ranks(report, spec, placement.sharding);
  }
  report.add("kernel", run.kernel, {{"kernel", run.kernel}});
  const std::optional<int> count = team != nullptr ? std::optional(team->size()) : std::nullopt;
  if (run.seconds) add_speed(report, *run.seconds, spec.flops(), data.bytes(), count);
  if (run.overlap) add_overlap(report, *run.overlap);
  if (trace) write_trace(report, *trace, run.trace);
  return conclude(report, verdict, flags.common.json);
}

}  // namespace

int run_gemm(const GemmFlags& flags) { return run(flags, {choose_devices(flags.common.device, 1), {}, nullptr}); }

int run_dist_gemm(const Team& team, const GemmFlags& flags, const RankFlags& ranks) {
  // Equality is with the sum rounded once, so nothing may be rounded on the way.
  const harness::Sharding sharding{.schedule = ranks.schedule,
                                   .ranks = team.size(),
                                   .strategy = ranks.strategy,
                                   .f32_partials = ranks.f32_partials || flags.common.eps == 0.0};
  return run(flags, {team.devices(), sharding, &team, ranks.trace.has_value()}, ranks.trace);
}

}  // namespace tileweft::cli
