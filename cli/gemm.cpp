#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/devices.hpp"
#include "cli/gemm_inputs.hpp"
#include "cli/gemm_run.hpp"
#include "cli/measure.hpp"
#include "harness/verify.hpp"
#include "runtime/text.hpp"

namespace tileweft::cli {
namespace {

Placement place(const CommonFlags& flags, const std::optional<RankFlags>& ranks) {
  if (!ranks) return {.devices = choose_devices(flags.device, 1), .sharding = {}, .in_world = false};
  const std::vector<Device> devices = choose_devices(flags.device, ranks->ranks);
  // Equality is with the sum rounded once, so nothing may be rounded on the way.
  const harness::Sharding sharding{.schedule = ranks->schedule,
                                   .ranks = static_cast<int>(devices.size()),
                                   .strategy = ranks->strategy,
                                   .f32_partials = ranks->f32_partials || flags.eps == 0.0};
  return {.devices = devices, .sharding = sharding, .in_world = true};
}

void add_problem(Report& report, const harness::GemmSpec& spec, const Placement& placement) {
  add_product(report, placement.in_world ? "dist-gemm" : "gemm", spec);
  std::vector<std::string> devices;
  for (const Device device : placement.devices) {
    if (devices.empty() || device.index > placement.devices[devices.size() - 1].index)
      devices.push_back(describe(device));
  }
  report.add("device", fmt::to_string(fmt::join(devices, ", ")), {{"devices", devices}});
}

void add_ranks(Report& report, const harness::GemmSpec& spec, const harness::Sharding& sharding) {
  for (const auto& [name, schedule] : schedule_names()) {
    if (schedule != sharding.schedule) continue;
    const std::size_t heap = sharding.heap_bytes(spec);
    report.add("schedule",
               fmt::format("{} on {} ranks, each with a heap of {}", name, sharding.ranks,
                           detail::bytes_text(static_cast<double>(heap))),
               {{"schedule", name}, {"ranks", sharding.ranks}, {"heap_bytes", heap}});
  }
  const harness::Sharding::Part part = sharding.part(spec, 0);
  const std::array local{sharding.gathers() ? part.d_rows.size() : spec.m,
                         sharding.gathers() ? part.d_columns.size() : spec.n, part.k.size()};
  report.add("local", fmt::format("M={} N={} K={} on rank 0", local[0], local[1], local[2]),
             {{"local_m", local[0]}, {"local_n", local[1]}, {"local_k", local[2]}});
}

}  // namespace

int run_gemm(const GemmFlags& flags, const std::optional<RankFlags>& ranks) {
  const Placement placement = place(flags.common, ranks);
  const Inputs inputs(flags.common.inputs, {"a", "b", "c", "bias"});
  const harness::GemmSpec spec = describe_gemm(flags, inputs, placement.devices.front().kind);
  if (flags.common.output) detail::require_writable(*flags.common.output);
  require_room(spec, placement);

  Progress progress;
  progress.show("preparing the data");
  const harness::GemmData data = load_gemm(spec, inputs);
  const GemmRun run = run_and_time(data, placement, flags, progress);
  progress.show("verifying");
  const harness::Verdict verdict = verify(data, placement.sharding, {.eps = flags.common.eps});
  if (verdict.passed() && flags.common.output) detail::write_safetensors(*flags.common.output, {{"d", data.d.view()}});
  progress.show("");

  Report report;
  add_problem(report, spec, placement);
  if (placement.in_world) add_ranks(report, spec, placement.sharding);
  report.add("kernel", run.kernel, {{"kernel", run.kernel}});
  const std::optional<int> count = placement.in_world ? std::optional(placement.sharding.ranks) : std::nullopt;
  if (run.seconds) add_speed(report, *run.seconds, spec.flops(), data.bytes(), count);
  return conclude(report, verdict, flags.common.json);
}

}  // namespace tileweft::cli
