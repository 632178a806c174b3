#include "comm/collectives/barrier.hpp"

#include <atomic>

#include "comm/heap/host_meeting.hpp"

namespace tileweft::detail::comm {
namespace {

// The protocol of `Signals`, for ranks on the CPU.

void open_on_host(const HostWaiter& waiter, const Call& call) {
  const WorldHandle& world = call.world;
  const std::uint64_t number = waiter.call;
  const std::uint64_t arrival = arrival_word(number, call.signature);
  for (int peer = 0; peer < world.size && !waiter.has_failed(); ++peer)
    std::atomic_ref(waiter.world.segment(peer).arrivals[world.arrival_slot(number, world.rank)]) = arrival;
  for (int peer = 0; peer < world.size; ++peer) {
    const std::atomic_ref word(world.own.arrivals[world.arrival_slot(number, peer)]);
    if (waiter.until(peer, [&] { return is_arrival_for(word, number); }) && word != arrival)
      waiter.fail(Failure::Cause::mismatch, peer);
  }
}

void close_on_host(const HostWaiter& waiter, const Call& call) {
  const WorldHandle& world = call.world;
  const std::uint64_t done = world.own.control->epoch + 1;
  for (int peer = 0; peer < world.size && !waiter.has_failed(); ++peer)
    std::atomic_ref(waiter.world.segment(peer).progress[progress_slot(world.rank, 0)]) = done;
  for (int peer = 0; peer < world.size; ++peer) {
    const std::atomic_ref word(world.own.progress[progress_slot(peer, 0)]);
    waiter.until(peer, [&] { return reached(word, done); });
  }
}

}  // namespace

void pass_barrier(const WorldState& world, const Queue& queue, const Barrier& barrier) {
  if (queue.device.is_cuda()) return queue.launch("barrier", {.blocks = 1}, barrier);
  const Call& call = barrier.call;
  Control& control = *call.world.own.control;
  const HostWaiter waiter{world, call.operation, control.calls + 1};
  barrier.kind == Barrier::Kind::closing ? close_on_host(waiter, call) : open_on_host(waiter, call);
  if (barrier.kind == Barrier::Kind::opening) return;
  control.calls += 1;
  control.epoch += call.steps;
}

}  // namespace tileweft::detail::comm
