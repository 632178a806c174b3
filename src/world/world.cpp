#include "tileweft/world.hpp"

#include <utility>

#include "runtime/arguments.hpp"
#include "runtime/driver_sharing.hpp"
#include "world/environment.hpp"
#include "world/exchange.hpp"
#include "world/roster.hpp"
#include "world/split.hpp"
#include "world/state.hpp"

namespace tileweft {

using detail::WorldState;

Range shard_range(std::int64_t size, int rank, int ranks) {
  if (size < 0 || rank < 0 || rank >= ranks) {
    detail::fail(ErrorKind::invalid_argument, "shard_range: there is no shard {} of {} in a size of {}", rank, ranks,
                 size);
  }
  return detail::Split(size, ranks).range(rank);
}

std::size_t heap_bytes_for(const Dims& sizes, DType dtype, int ranks) {
  detail::require_matrix_sizes("heap_bytes_for", "the tensor", sizes);
  if (ranks < 1 || ranks > detail::max_ranks) {
    detail::fail(ErrorKind::invalid_argument, "heap_bytes_for: ranks is {}, but must be from 1 to {}", ranks,
                 detail::max_ranks);
  }
  if (dtype == DType::f16) dtype = DType::f32;  // The type in which the terms of its sums travel.
  const std::int64_t batches = sizes.size() == 3 ? sizes[0] : 1;
  const detail::Matrix whole = detail::padded_matrix(dtype, batches, sizes[-2], sizes[-1]);
  std::size_t bytes = 0;
  for (const detail::Matrix& slot :
       {row_slot(whole, ranks), row_slot(whole.transposed(), ranks), column_slot(whole, ranks)}) {
    const detail::Matrix flat = detail::flat_slots(dtype, 1, slot.batches * slot.rows * slot.columns);
    bytes = std::max({bytes, padded_bytes(slot), padded_bytes(flat)});
  }
  return ranks * bytes;
}

World::World(int rank, int size, Device device, const AllGatherBytes& all_gather_bytes, const WorldOptions& options)
    : state_(detail::join_world(rank, size, device, all_gather_bytes, options)) {}

World World::meet(std::string_view name, int rank, int size, Device device, const WorldOptions& options) {
  detail::check_rank(rank, size);
  detail::Mesh mesh(name, rank, size, detail::timeout_seconds(options));
  return {rank, size, device, all_gather_over(mesh), options};
}

std::optional<Launcher> Launcher::from_environment() { return detail::find_launcher(detail::from_this_process); }

World World::from_environment(std::optional<Device> device, const WorldOptions& options) {
  const Launcher launcher = Launcher::from_environment().value_or(Launcher{});
  if (!device) {
    const int gpus = detail::driver::gpu_count();
    device = gpus == 0 ? Device::cpu() : Device::cuda(launcher.local_rank % gpus);
  }
  if (launcher.spans_machines) {
    detail::Hub hub = detail::Hub::at(launcher, detail::timeout_seconds(options));
    return {launcher.rank, launcher.size, *device, [&](auto mine, auto all) { hub.all_gather(mine, all); }, options};
  }
  if (launcher.size > 1) return meet(launcher.job, launcher.rank, launcher.size, *device, options);
  return {0, 1, *device, [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); }, options};
}

World::World(World&& other) noexcept = default;

World& World::operator=(World&& other) noexcept {
  World old(std::move(other));
  std::swap(state_, old.state_);
  return *this;
}

World::~World() {
  if (!state_ || !state_->stream) return;
  try {
    detail::driver::synchronize(state_->device.index, state_->stream.get());
    // Once the others see that this rank has left, they no longer wait for its kernels.
    if ((state_->watcher || state_->nccl) && !state_->shares_context)
      detail::driver::synchronize_gpu(state_->device.index);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken context has nothing left to wait for.
  }
}

int World::rank() const { return WorldState::of(*this).rank; }
int World::size() const { return WorldState::of(*this).size; }
Device World::device() const { return WorldState::of(*this).device; }
std::size_t World::heap_bytes() const { return WorldState::of(*this).heap.bytes(); }
int World::sm_count() const { return WorldState::of(*this).processors; }
Transport World::transport() const { return WorldState::of(*this).nccl ? Transport::nccl : Transport::memory; }
Stream World::stream() const { return WorldState::of(*this).stream.get(); }

DeviceHandle World::device_handle() const {
  if (transport() == Transport::nccl)
    detail::fail(ErrorKind::unsupported,
                 "device_handle: this world's ranks are joined by NCCL, so no kernel can reach another's memory");
  return DeviceHandle(WorldState::of(*this).handle());
}

void World::check() const { WorldState::of(*this).check(); }

void World::synchronize(std::optional<Stream> stream) const {
  if (device().is_cuda()) detail::driver::synchronize(device().index, stream.value_or(this->stream()));
  check();
}

void World::abandon() {  // NOLINT(readability-make-member-function-const): it changes the world.
  WorldState::of(*this).poison(
      {.cause = detail::Failure::Cause::abandoned, .operation = {}, .reporter = rank(), .culprit = rank(), .call = 0});
}

}  // namespace tileweft
