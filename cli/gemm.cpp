#include <fmt/format.h>

#include <algorithm>

#include "cli/devices.hpp"
#include "cli/gemm_inputs.hpp"
#include "cli/gemm_run.hpp"
#include "cli/measure.hpp"
#include "harness/verify.hpp"
#include "runtime/text.hpp"

namespace tileweft::cli {
namespace {

void add_ranks(Report& report, const harness::GemmSpec& spec, const harness::Sharding& sharding) {
  const std::string name = name_in(schedule_names(), sharding.schedule);
  const std::size_t heap = sharding.heap_bytes(spec);
  report.add("schedule", fmt::format("{}, through a heap of {}", name, detail::bytes_text(static_cast<double>(heap))),
             {{"schedule", name}, {"heap_bytes", heap}});
  const harness::Sharding::Part part = sharding.part(spec, 0);
  const std::array local{sharding.gathers() ? part.d_rows.size() : spec.m,
                         sharding.gathers() ? part.d_columns.size() : spec.n, part.k.size()};
  report.add("local", fmt::format("M={} N={} K={} on rank 0", local[0], local[1], local[2]),
             {{"local_m", local[0]}, {"local_n", local[1]}, {"local_k", local[2]}});
}

int run(const GemmFlags& flags, const Placement& placement) {
  const Team* team = placement.team;
  const bool reports = team == nullptr || team->has(0);
  const Inputs inputs(flags.common.inputs, {"a", "b", "c", "bias"});
  const harness::GemmSpec spec = describe_gemm(flags, inputs, placement.devices.front().kind);
  if (flags.common.output) detail::require_writable(*flags.common.output);
  require_room(spec, placement);

  Progress progress(reports);
  progress.show("preparing the data");
  const harness::GemmData data = load_gemm(spec, inputs);
  const GemmRun run = run_and_time(data, placement, flags, progress);
  if (!reports) return exit_verified;
  progress.show("verifying");
  const harness::Verdict verdict = verify(data, placement.sharding, {.eps = flags.common.eps});
  if (verdict.passed() && flags.common.output) detail::write_safetensors(*flags.common.output, {{"d", data.d.view()}});
  progress.show("");

  Report report;
  add_product(report, team == nullptr ? "gemm" : "dist-gemm", spec);
  if (team == nullptr) {
    const std::string device = describe(placement.devices.front());
    report.add("device", device, {{"devices", std::vector{device}}});
  } else {
    team->describe_in(report);
    add_ranks(report, spec, placement.sharding);
  }
  report.add("kernel", run.kernel, {{"kernel", run.kernel}});
  const std::optional<int> count = team != nullptr ? std::optional(team->size()) : std::nullopt;
  if (run.seconds) add_speed(report, *run.seconds, spec.flops(), data.bytes(), count);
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
  return run(flags, {team.devices(), sharding, &team});
}

}  // namespace tileweft::cli
