#include "cli/gemm_run.hpp"

#include <fmt/format.h>

#include <functional>

#include "cli/devices.hpp"
#include "cli/measure.hpp"

namespace tileweft::cli {
namespace {

using harness::PlacedGemm;

/// All that one rank uses. It is made before the ranks run and freed after, since either may wait for the whole GPU.
struct RankData {
  std::vector<PlacedGemm> copies;
  detail::Memory workspace;
  GemmRun run;
};

double bytes_of(const harness::GemmSpec& spec, const harness::Sharding::Part& part) {
  const auto elements = [&](Range rows, Range columns) {
    return static_cast<double>(spec.batches.value_or(1)) * static_cast<double>(rows.size()) *
           static_cast<double>(columns.size());
  };
  return (elements(part.a_rows, part.k) + elements(part.b_rows, part.k)) * size_of(spec.dtype) +
         elements(part.d_rows, part.d_columns) * size_of(spec.out_dtype) * (spec.beta == 0 ? 1 : 2);
}

void run_rank(RankData& own, World* world, harness::Workload workload, const CommonFlags& flags, Progress& progress) {
  const PlacedGemm& first = own.copies.front();
  const std::size_t workspace_bytes = first.workspace_bytes(world);
  own.workspace = detail::allocate(workload.device, workspace_bytes);
  own.run.kernel = first.kernel(world);
  if (world != nullptr) harness::meet_hosts(*world);

  const Launch launch(workload.stream, {own.workspace.get(), workspace_bytes});
  workload.copies = static_cast<int>(own.copies.size());
  workload.enqueue = [&](int copy) { own.copies[copy].run(world, launch); };
  const MeasureHooks hooks{.poison = [&] { first.d.poison(workload.stream); },
                           .after_sample =
                               [&] {
                                 if (world != nullptr) world->check();
                               }};
  own.run.seconds = measure(workload, hooks, flags, progress);
}

std::size_t heap_bytes(const harness::GemmSpec& spec, const Placement& placement) {
  if (placement.team == nullptr) return 0;
  const std::size_t to_multiply = placement.sharding.heap_bytes(spec);
  if (!placement.team->is_launched()) return to_multiply;
  const Dims d = placement.sharding.splits_d_by_rows() ? spec.sizes(spec.m, spec.n) : spec.sizes(spec.n, spec.m);
  // Processes collect the result by an all-gather.
  return std::max(to_multiply,
                  placement.devices.front().is_cuda() ? std::size_t{16} << 20U : heap_bytes_for(d, spec.out_dtype, 1));
}

}  // namespace

void require_room(const harness::GemmSpec& spec, const Placement& placement) {
  double host = bytes_of(spec, harness::Sharding().part(spec, 0));
  if (placement.team != nullptr && placement.team->is_launched()) host *= placement.sharding.ranks;
  require_memory(Device::cpu(), host);
  const auto heap = static_cast<double>(heap_bytes(spec, placement));
  std::map<int, double> gpus;
  for (int rank = 0; const Device device : placement.devices) {
    double& total = device.is_cuda() ? gpus[device.index] : host;
    total += bytes_of(spec, placement.sharding.part(spec, rank++)) + heap;
  }
  for (const auto& [gpu, bytes] : gpus) require_memory(Device::cuda(gpu), bytes);
  require_memory(Device::cpu(), host);
}

GemmRun run_and_time(const harness::GemmData& data, const Placement& placement, const GemmFlags& flags,
                     Progress& progress) {
  const Device device = placement.devices.front();
  const double bytes_on_device =
      data.bytes() * static_cast<double>(std::ranges::count(placement.devices, device)) / placement.sharding.ranks;
  const int copies = flags.common.iterations == 0 ? 1 : harness::copies_to_defeat_cache(device, bytes_on_device);
  harness::GemmStorage storage = flags.storage;
  storage.c = storage.d;
  const Team* team = placement.team;
  std::vector<RankData> ranks(placement.devices.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    for (int copy = 0; copy < copies && (team == nullptr || team->has(rank)); ++copy) {
      ranks[rank].copies.emplace_back(data, placement.devices[rank], storage, placement.sharding, rank);
    }
  }

  progress.show("running");
  if (team != nullptr) {
    team->run(heap_bytes(data.spec, placement), [&](World& world) {
      RankData& own = ranks[world.rank()];
      run_rank(own, &world, {.device = world.device(), .stream = world.stream(), .world = &world}, flags.common,
               progress);
      if (team->is_launched()) own.copies.front().collect_all(world, data);
    });
  } else {
    const auto stream = device.is_cuda() ? detail::driver::create_stream(device.index) : nullptr;
    run_rank(ranks.front(), nullptr, {.device = device, .stream = stream.get()}, flags.common, progress);
    if (stream) detail::driver::synchronize(device.index, stream.get());
  }
  if (team == nullptr || !team->is_launched()) {
    for (const RankData& rank : ranks) rank.copies.front().collect(data);
  }
  return ranks.front().run;
}

}  // namespace tileweft::cli
