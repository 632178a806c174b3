#include "comm/collectives/barrier.hpp"

#include <atomic>

#include "comm/heap/host_meeting.hpp"

namespace tileweft::detail::comm {
namespace {

/// The protocol of `Signals`, for ranks on the CPU.
class HostBarrier {
 public:
  HostBarrier(const WorldState& world, const Call& call)
      : world_(world),
        call_(call),
        control_(*call.world.own.control),
        waiter_{world, call.operation, control_.calls + 1} {}

  void open() const {
    const std::uint64_t number = waiter_.call;
    const std::uint64_t arrival = arrival_word(number, call_.signature);
    for (int peer = 0; peer < world_.size && !waiter_.has_failed(); ++peer)
      std::atomic_ref(world_.segment(peer).arrivals[call_.world.arrival_slot(number, world_.rank)]) = arrival;
    for (int peer = 0; peer < world_.size; ++peer) {
      const std::atomic_ref word(call_.world.own.arrivals[call_.world.arrival_slot(number, peer)]);
      if (waiter_.until(peer, [&] { return is_arrival_for(word, number); }) && word != arrival)
        waiter_.fail(Failure::Cause::mismatch, peer);
    }
  }

  void close() const {
    const std::uint64_t done = control_.epoch + 1;
    for (int peer = 0; peer < world_.size && !waiter_.has_failed(); ++peer)
      std::atomic_ref(world_.segment(peer).progress[progress_slot(world_.rank, 0)]) = done;
    for (int peer = 0; peer < world_.size; ++peer) {
      const std::atomic_ref word(call_.world.own.progress[progress_slot(peer, 0)]);
      waiter_.until(peer, [&] { return reached(word, done); });
    }
  }

  void finish() const {
    control_.calls += 1;
    control_.epoch += call_.steps;
  }

 private:
  const WorldState& world_;
  const Call& call_;
  Control& control_;
  HostWaiter waiter_;
};

}  // namespace

void pass_barrier(const WorldState& world, const Queue& queue, const Barrier& barrier) {
  if (queue.device.is_cuda()) return queue.launch("barrier", {.blocks = 1}, barrier);
  const HostBarrier host(world, barrier.call);
  barrier.kind == Barrier::Kind::closing ? host.close() : host.open();
  if (barrier.kind != Barrier::Kind::opening) host.finish();
}

}  // namespace tileweft::detail::comm
