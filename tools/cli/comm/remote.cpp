#include <fmt/format.h>

#include "runtime/text.hpp"
#include "tools/cli/comm/team.hpp"
#include "tools/cli/measure.hpp"

namespace tileweft::cli {
namespace {

void add_table(Report& report, const harness::RemoteTable& table, int ranks) {
  if (table.rows.empty()) return;
  const bool has_total = std::ssize(table.rows.front().bytes_per_second) > ranks;
  std::string heading;
  for (int rank = 0; rank < ranks; ++rank)
    heading += fmt::format("{:>10}", fmt::format("{} {}", has_total ? "rank" : "on", rank));
  Report::Json rows = Report::Json::array();
  report.add("GB/s", heading + (has_total ? "    in all" : ""));
  for (const auto& [label, rates] : table.rows) {
    std::string line;
    std::vector<double> gigabytes;
    for (const double rate : rates) line += fmt::format("{:>10.1f}", gigabytes.emplace_back(rate / 1e9));
    rows.push_back({{"label", label}, {"gb_s", std::vector(gigabytes.begin(), gigabytes.begin() + ranks)}});
    if (has_total) rows.back()["total_gb_s"] = gigabytes.back();
    report.add(label, line, {{"rows", rows}});
  }
}

}  // namespace

int run_remote(const Team& team, const RemoteFlags& flags, const CommonFlags& common) {
  const std::int64_t usual_bytes = team.devices().front().is_cuda() ? 256 << 20 : 4 << 20;
  const harness::RemoteSpec spec{
      .pattern = flags.pattern,
      .bytes = flags.bytes.value_or(needs_atomics(flags.pattern) ? usual_bytes / 4 : usual_bytes),
      .addend = flags.addend,
      .repeats = {common.iterations, common.warmup_iterations}};
  const auto bytes = static_cast<double>(spec.bytes);
  team.require_room(static_cast<double>(spec.heap_bytes(team.size())), 2 * bytes);
  Progress progress;
  if (team.has(0)) progress.show("running");
  harness::RemoteTable table;
  team.run(spec.heap_bytes(team.size()), [&](World& world) {
    const harness::RemoteTable own = run_remote(world, spec);
    if (world.rank() == 0) table = own;
  });
  progress.show("");
  if (!team.has(0)) return exit_verified;

  Report report;
  const std::string name = name_in(pattern_names(), flags.pattern);
  report.add("remote", fmt::format("{}, {} a rank", name, detail::bytes_text(bytes)),
             {{"command", "remote"}, {"pattern", name}, {"bytes", spec.bytes}});
  team.describe_in(report);
  add_table(report, table, team.size());
  return conclude(report, table.verdict, common.json);
}

}  // namespace tileweft::cli
