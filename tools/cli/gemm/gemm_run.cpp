#include "tools/cli/gemm/gemm_run.hpp"

#include <fmt/format.h>

#include <functional>

#include "comm/state.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/measure.hpp"
#include "tools/harness/gemm/verify_ranks.hpp"

namespace tileweft::cli {
namespace {

using harness::PlacedGemm;
using harness::Sharding;

/// All that one rank uses. It is made before the ranks run and freed after, since either may wait for the whole GPU.
struct RankData {
  std::vector<PlacedGemm> copies;
  std::vector<PlacedGemm> local_copies;  ///< Of its plain GEMM, if that is to be timed too.
  detail::Memory workspace;
  GemmRun run;
};

/// One thing to time.
struct Variant {
  std::vector<PlacedGemm> copies;
  World* world;
};

double bytes_of(const harness::GemmSpec& spec, const Sharding::Part& part) {
  const auto elements = [&](const Sharding::Block& block) {
    return harness::element_count(spec.sizes(block.rows.size(), block.columns.size()));
  };
  return (elements(part.a) + elements(part.b)) * size_of(spec.dtype) +
         (elements(part.d) + (spec.beta == 0 ? 0 : elements(part.c))) * size_of(spec.out_dtype);
}

/// The GEMM itself; then compute alone, communication alone, and if there is such a thing, fused for unfused or
/// unfused for fused.
std::vector<Variant> variants_of(const RankData& own, World* world, bool is_unfused) {
  std::vector<Variant> variants{{own.copies, world}};
  if (own.local_copies.empty()) return variants;
  const auto add = [&]() -> std::vector<PlacedGemm>& {
    return variants.emplace_back(Variant{own.copies, world}).copies;
  };
  variants.push_back({own.local_copies, nullptr});
  for (PlacedGemm& copy : add()) copy.multiplies = false;
  if (!detail::comm::WorldState::of(*world).can_fuse()) return variants;
  for (PlacedGemm& copy : add()) copy.sharding.strategy = is_unfused ? Strategy::automatic : Strategy::unfused;
  return variants;
}

void run_rank(RankData& own, const harness::Workload& where, const Placement& placement, const CommonFlags& flags,
              Progress& progress) {
  World* const world = where.world;
  const bool is_unfused = placement.sharding.strategy == Strategy::unfused;
  const std::vector<Variant> variants = variants_of(own, world, is_unfused);
  const PlacedGemm& first = own.copies.front();
  std::size_t workspace_bytes = 0;
  for (const Variant& variant : variants)
    workspace_bytes = std::max(workspace_bytes, variant.copies.front().needs(variant.world).workspace_bytes);
  own.workspace = detail::allocate(where.device, workspace_bytes);
  own.run.kernel = first.needs(world).kernel;
  if (world != nullptr) harness::meet_hosts(*world);

  const Launch launch(where.stream, {own.workspace.get(), workspace_bytes}, world != nullptr ? world->sm_count() : 0);
  std::vector<harness::Workload> workloads;
  workloads.reserve(variants.size());
  for (const Variant& variant : variants) {
    workloads.push_back({where.device, where.stream, static_cast<int>(variant.copies.size()),
                         [&](int copy) { variant.copies[copy].run(variant.world, launch); }, world});
  }
  const auto poison = [&] { first.d.poison(where.stream); };
  const std::vector<double> seconds = measure_in_turn(workloads, poison, flags, progress);
  if (!seconds.empty()) own.run.seconds = seconds[0];
  if (seconds.size() == 3) own.run.overlap = {seconds[1], seconds[2], seconds[0], std::nullopt};
  if (seconds.size() == 4)
    own.run.overlap = {seconds[1], seconds[2], seconds[is_unfused ? 0 : 3], seconds[is_unfused ? 3 : 0]};
  if (!placement.traces) return;
  if (!detail::comm::WorldState::of(*world).can_fuse() || is_unfused)
    detail::fail(ErrorKind::invalid_argument, "--trace records kernels that communicate, and an unfused call has none");
  own.run.trace = harness::record_trace(*world, [&] { first.run(world, launch); });
}

std::size_t heap_bytes(const harness::GemmSpec& spec, const Placement& placement) {
  if (placement.team == nullptr) return 0;
  const std::size_t to_multiply = placement.sharding.heap_bytes(spec);
  // Processes collect the result by an all-gather.
  const std::size_t to_collect =
      placement.team->is_launched() ? heap_bytes_for(spec.sizes(spec.m, spec.n), spec.out_dtype, 1) : 0;
  return std::max({to_multiply, to_collect, std::size_t{1} << 20U});
}

}  // namespace

void require_room(const harness::GemmSpec& spec, const Placement& placement, bool is_timed) {
  const Team* const team = placement.team;
  const auto is_here = [&](int rank) { return team == nullptr || team->is_on_this_machine(rank); };
  const double whole = bytes_of(spec, Sharding().part(spec, 0));
  require_memory(Device::cpu(), whole);
  const auto heap = static_cast<double>(heap_bytes(spec, placement));
  double host = team != nullptr && team->is_launched() ? 0 : whole;
  std::map<int, double> gpus;
  for (int rank = 0; rank < placement.sharding.ranks; ++rank) {
    if (!is_here(rank)) continue;
    if (team != nullptr && team->is_launched()) host += whole;
    const Device device = placement.devices[rank];
    double& total = device.is_cuda() ? gpus[device.index] : host;
    total += bytes_of(spec, placement.sharding.part(spec, rank)) + heap;
    if (team != nullptr && is_timed) total += bytes_of(spec, placement.sharding.local_part(spec, rank));
  }
  for (const auto& [gpu, bytes] : gpus) require_memory(Device::cuda(gpu), bytes);
  require_memory(Device::cpu(), host);
}

GemmRun run_and_time(const harness::GemmData& data, const Placement& placement, const GemmFlags& flags,
                     Progress& progress) {
  const Device device = placement.devices.front();
  const Sharding& sharding = placement.sharding;
  const double bytes_on_device =
      data.bytes() * static_cast<double>(std::ranges::count(placement.devices, device)) / sharding.ranks;
  const bool is_timed = flags.common.iterations > 0;
  const int copies = copy_count(device, bytes_on_device, flags.common);
  harness::GemmStorage storage = flags.storage;
  storage.c = storage.d;
  const Team* team = placement.team;
  std::vector<RankData> ranks(placement.devices.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    for (int copy = 0; copy < copies && (team == nullptr || team->has(rank)); ++copy) {
      ranks[rank].copies.emplace_back(data, placement.devices[rank], storage, sharding, rank);
      if (team != nullptr && is_timed)
        ranks[rank].local_copies.emplace_back(data, placement.devices[rank], storage, Sharding{},
                                              sharding.local_part(data.spec, rank));
    }
  }

  progress.show("running");
  const harness::VerifyOptions bound{.eps = flags.common.eps};
  GemmRun& run = ranks.front().run;
  if (team != nullptr) {
    team->run(heap_bytes(data.spec, placement), [&](World& world) {
      RankData& own = ranks[world.rank()];
      run_rank(own, {.device = world.device(), .stream = world.stream(), .world = &world}, placement, flags.common,
               progress);
      if (!team->is_launched()) return;
      world.synchronize();
      progress.show("verifying");
      run.verdict = verify_in_world(world, data, sharding, own.copies.front(), bound);
    });
    if (team->is_launched()) return run;
  } else {
    const auto stream = device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr;
    run_rank(ranks.front(), {.device = device, .stream = stream.get()}, placement, flags.common, progress);
    if (stream) detail::driver::synchronize(device.index, stream.get());
  }
  progress.show("verifying");
  std::vector<PlacedGemm> results;
  results.reserve(ranks.size());
  for (const RankData& rank : ranks) results.push_back(rank.copies.front());
  run.verdict = verify_ranks(data, sharding, results, bound);
  return run;
}

}  // namespace tileweft::cli
