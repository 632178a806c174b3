#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "tools/cli/attention/attention_report.hpp"
#include "tools/cli/attention/decode_inputs.hpp"
#include "tools/cli/comm/team.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/attention/placed_decode.hpp"
#include "tools/harness/attention/verify_attention.hpp"
#include "tools/harness/comm/shared_verdict.hpp"

namespace tileweft::cli {
namespace {

using harness::PlacedDecode;

/// One rank's copies of its tensors, and how its calls went.
struct Rank {
  std::vector<PlacedDecode> copies;
  detail::Memory workspace;
  std::string kernel;
  std::optional<double> seconds;

  void run(harness::Workload workload, const CommonFlags& flags, Progress& progress) {
    World* const world = workload.world;
    const detail::distributed::Needs needs = copies.front().needs(world);
    kernel = needs.kernel;
    workspace = detail::allocate(workload.device, needs.workspace_bytes);
    if (world != nullptr) harness::meet_hosts(*world);
    const Launch launch(workload.stream, {workspace.get(), needs.workspace_bytes});
    workload.copies = static_cast<int>(copies.size());
    workload.enqueue = [&](int copy) { copies[copy].run(world, launch); };
    seconds = measure(workload, [&] { copies.front().poison(workload.stream); }, flags, progress);
  }
};

std::vector<Rank> place_ranks(const DecodeData& data, const Team& team, const AttentionFlags& flags) {
  const harness::Storage storage{flags.heads_outside ? harness::Layout::heads_outside : harness::Layout::row_major};
  const double bytes = data.attention.spec.bytes();
  const Device first = team.devices().front();
  const auto sharers = static_cast<double>(std::ranges::count(team.devices(), first));
  const int count = copy_count(first, bytes * sharers / team.size(), flags.common);
  std::vector<Rank> ranks(team.size());
  for (int rank = 0; rank < team.size(); ++rank) {
    if (!team.has(rank)) continue;
    const harness::KeyCache cache = data.cache(rank, team.size());
    require_memory(team.devices()[rank], cache.bytes() * count);
    while (std::ssize(ranks[rank].copies) < count)
      ranks[rank].copies.emplace_back(data.attention, cache, team.devices()[rank], storage, storage);
  }
  return ranks;
}

/// Checks the results of this process's ranks, and leaves one in `data`. A result with the same bits as the one before
/// needs no second look.
harness::Verdict verify_results(const harness::AttentionData& data, const std::vector<Rank>& ranks,
                                const CommonFlags& flags) {
  const auto bits = [](const harness::Array& array) {
    return std::string(static_cast<const char*>(array.view().data), array.bytes());
  };
  harness::Verdict total;
  harness::Verdict verdict;
  std::optional<std::string> last;
  for (const Rank& rank : ranks) {
    if (rank.copies.empty()) continue;
    rank.copies.front().collect(data);
    const std::string result = bits(data.o) + bits(data.lse);
    if (result != std::exchange(last, result)) verdict = verify(data, {.eps = flags.eps});
    total.add(verdict);
  }
  return total;
}

}  // namespace

int run_decode(const Team& team, const DecodeFlags& flags) {
  const CommonFlags& common = flags.attention.common;
  const Device device = team.devices().front();
  const Inputs inputs(common.inputs, {"q", "k", "v", "sinks", "cache_seqlens", "block_table"});
  if (common.output && team.has(0)) detail::require_writable(*common.output);
  Progress progress(team.has(0));
  progress.show("preparing the data");
  const DecodeData data = prepare_decode(flags, inputs, device);
  const harness::AttentionSpec& spec = data.attention.spec;
  std::vector<Rank> ranks = place_ranks(data, team, flags.attention);

  progress.show("running");
  harness::Verdict verdict;
  if (team.size() == 1) {
    const auto stream = device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr;
    ranks.front().run({.device = device, .stream = stream.get()}, common, progress);
    if (stream) detail::driver::synchronize(device.index, stream.get());
  } else {
    team.run(harness::decode_heap_bytes(spec, team.size()), [&](World& world) {
      ranks[world.rank()].run({.device = world.device(), .stream = world.stream(), .world = &world}, common, progress);
      world.synchronize();
      if (team.is_launched()) verdict = share_verdict(world, verify_results(data.attention, ranks, common));
    });
  }
  progress.show("verifying");
  if (!team.is_launched()) verdict = verify_results(data.attention, ranks, common);
  if (!team.has(0)) return exit_verified;
  if (verdict.passed() && common.output) {
    const harness::Array lse =
        harness::Array::copy_of(by_sequence(spec, data.attention.lse.view()), Device::cpu(), DType::f32);
    detail::write_safetensors(*common.output, {{"o", by_sequence(spec, data.attention.o.view())}, {"lse", lse.view()}});
  }
  progress.show("");

  Report report;
  add_attention(report, "decode", data.attention);
  report.add("cache", data.page_size == 0 ? "contiguous" : fmt::format("pages of {}", data.page_size),
             {{"page_size", data.page_size}});
  team.describe_in(report);
  const Rank& first = ranks.front();
  report.add("kernel", first.kernel, {{"kernel", first.kernel}});
  if (first.seconds) {
    add_speed(report, *first.seconds, data.attention.flops(), data.attention.bytes(),
              team.size() > 1 ? std::optional(team.size()) : std::nullopt);
  }
  return conclude(report, verdict, common.json);
}

}  // namespace tileweft::cli
