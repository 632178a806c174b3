#include <fmt/format.h>

#include <set>

#include "comm/collectives/run_collective.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/text.hpp"
#include "tools/cli/comm/team.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/comm/payload.hpp"
#include "tools/harness/comm/shared_verdict.hpp"

namespace tileweft::cli {
namespace {

struct Timing {
  std::int64_t bytes;
  std::optional<double> seconds;
};

std::vector<Timing> sizes_for(const Team& team, const CollectiveFlags& flags) {
  if (flags.operation == detail::Operation::barrier) return {{0, {}}};
  if (flags.bytes) return {{*flags.bytes, {}}};
  std::int64_t most = team.devices().front().is_cuda() ? 64 << 20 : 1 << 20;
  if (flags.algorithm == AllReduceAlgorithm::one_shot) most = detail::comm::most_one_shot_bytes(team.size());
  std::vector<Timing> sizes;
  for (std::int64_t bytes = 256; bytes <= most; bytes *= 4) sizes.push_back({bytes, {}});
  return sizes;
}

/// Returns the verdict on all ranks.
harness::Verdict time_size(World& world, const CollectiveFlags& flags, const CommonFlags& common, Timing& timing) {
  const DType dtype = common.dtype.value_or(DType::bf16);
  const auto elements = detail::ceil_div<std::int64_t>(timing.bytes, size_of(dtype));
  const auto pitch = detail::round_up<std::int64_t>(elements, 128);
  const int copies = copy_count(world.device(), 2.0 * static_cast<double>(timing.bytes), common);
  const harness::Payload payload(world, dtype, copies * pitch, common.seed);
  const harness::Array results(world.device(), dtype, {copies * pitch});
  const auto call_of = [&](int copy) {
    return harness::CollectiveCall{
        .operation = flags.operation, .columns = elements, .first = copy * pitch, .algorithm = flags.algorithm};
  };
  const auto result_of = [&](void* all, int copy) {
    return static_cast<std::byte*>(all) + copy * pitch * size_of(dtype);
  };

  results.poison(world.stream());
  harness::meet_hosts(world);
  Progress silent(false);
  const auto enqueue = [&](int copy) { payload.enqueue(call_of(copy), result_of(results.view().data, copy)); };
  const auto poison = [&] { results.poison(world.stream()); };
  timing.seconds = measure({world.device(), world.stream(), copies, enqueue, &world}, poison, common, silent);
  world.synchronize();

  std::vector<std::byte> on_host(results.bytes());
  detail::copy_and_wait(world.device(), on_host.data(), results.view().data, on_host.size(), world.stream());
  harness::Verdict verdict;
  for (const int copy : std::set{0, copies - 1})
    verdict.add(payload.verify(call_of(copy), result_of(on_host.data(), copy)));
  return share_verdict(world, verdict);
}

void add_timings(Report& report, const std::vector<Timing>& timings) {
  if (!timings.front().seconds) return;
  report.add("size", fmt::format("{:>12}{:>12}", "us", "GB/s"));
  Report::Json rows = Report::Json::array();
  for (const auto& [bytes, seconds] : timings) {
    const double microseconds = seconds.value_or(0) * 1e6;
    const double gigabytes = static_cast<double>(bytes) / microseconds / 1e3;
    rows.push_back({{"bytes", bytes}, {"time_us", microseconds}, {"gb_s", gigabytes}});
    report.add(detail::bytes_text(static_cast<double>(bytes)),
               fmt::format("{:>12.2f}{:>12.2f}", microseconds, gigabytes), {{"rows", rows}});
  }
}

}  // namespace

int run_collective(const Team& team, const CollectiveFlags& flags, const CommonFlags& common) {
  std::vector<Timing> timings = sizes_for(team, flags);
  const std::int64_t largest = timings.back().bytes;
  // On the CPU and over NCCL, the heap must hold the tensor, with some padding.
  const std::size_t heap_bytes = std::max<std::size_t>(largest + 4096 * std::int64_t{team.size()}, 256U << 20U);
  team.require_room(static_cast<double>(team.devices().front().is_cuda() ? heap_bytes : largest),
                    2.0 * static_cast<double>(largest));
  Progress progress;
  harness::Verdict verdict;
  team.run(heap_bytes, [&, sizes = timings](World& world) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      Timing timing = sizes[i];
      if (world.rank() == 0) progress.show(fmt::format("size {} of {}", i + 1, sizes.size()));
      const harness::Verdict of_size = time_size(world, flags, common, timing);
      if (world.rank() != 0) continue;
      verdict.add(of_size);
      timings[i] = timing;
    }
  });
  progress.show("");
  if (!team.has(0)) return exit_verified;

  Report report;
  const std::string name = name_in(collective_names(), flags.operation);
  const std::string_view dtype = detail::name_of(common.dtype.value_or(DType::bf16));
  report.add("collective", fmt::format("{}, {}", name, dtype),
             {{"command", "collective"}, {"operation", name}, {"dtype", dtype}});
  team.describe_in(report);
  add_timings(report, timings);
  return conclude(report, verdict, common.json);
}

}  // namespace tileweft::cli
