// The barriers of a warp, a block and a cluster.

#include <utility>

#include "tests/emulator/machine.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::ptx {
namespace {

using emulator::Clock;
using emulator::Progress;
using emulator::Space;

/// All that the lanes know. One entry for the warp stands for their own accesses.
Clock clock_of(const emulator::Warp& warp) {
  emulator::Arrivals arrivals;
  Progress all;
  for (const emulator::Thread* lane : warp.lanes) {
    arrivals.add(lane->view.clock);
    all = all.joined(lane->view.own);
  }
  if (all == Progress{}) return arrivals.clock();
  emulator::tick();
  const emulator::Actor actor = warp.lanes.front()->view.actor.own_warp();
  for (const Space space : {Space::shared, Space::global}) {
    const auto is_fenced = [&](Progress progress) { return progress.fenced(space) == progress.done(space); };
    if (all.fenced(space) == 0) continue;
    if (is_fenced(arrivals.clock().find(actor)) &&
        std::ranges::all_of(warp.lanes, [&](const emulator::Thread* lane) { return is_fenced(lane->view.own); })) {
      all.fenced(space) = all.done(space);
      continue;
    }
    all.fenced(space) = 0;
    for (const emulator::Thread* lane : warp.lanes) arrivals.add(Clock::Entry{lane->view.actor, lane->view.own});
  }
  arrivals.add(Clock::Entry{actor, all});
  return arrivals.clock();
}

/// `clock` must include all that the lanes know.
void share(const emulator::Warp& warp, const Clock& clock) {
  for (emulator::Thread* lane : warp.lanes) lane->view = {lane->view.actor, clock};
}

/// One lane acts for its warp. `bar.arrive` only releases.
void arrive_at_named(int number, int threads, bool waits, const Site& site) {
  emulator::meet_warp(site, nullptr, [&](emulator::Warp& warp) {
    constexpr const char* what = "a barrier in its block";
    emulator::NamedBarrier& barrier = emulator::running()->block.barriers.at(number);
    barrier.arrivals.add(clock_of(warp));
    if (waits) barrier.sleepers.push_back(&warp);
    barrier.arrived += warp_size;
    if (barrier.arrived < threads) {
      if (!waits) return;
      for (emulator::Thread* lane : warp.lanes) lane->waits_for = what;
      return barrier.waiters.wait(what);
    }
    for (const emulator::Warp* sleeper : barrier.sleepers) share(*sleeper, barrier.arrivals.clock());
    barrier.waiters.wake();
    barrier = {};
  });
}

void arrive_at_cluster(emulator::Thread& thread, const emulator::View& released) {
  emulator::Cluster& cluster = thread.block.cluster;
  emulator::require(!thread.awaited_phase, "it arrives at its cluster's barrier twice without a wait");
  thread.awaited_phase = cluster.phase;
  cluster.arrivals.add(released);
  if (++cluster.meeting.arrived < cluster.grid.kernel.threads * cluster.grid.shape.cluster_blocks) return;
  cluster.meeting.arrived = 0;
  ++cluster.phase;
  cluster.ended = cluster.arrivals.clock();
  cluster.meeting.waiters.wake();
  emulator::yield();
}

}  // namespace

void sync_warp(Site site) {
  emulator::meet_warp(site, nullptr, [](const emulator::Warp& warp) { share(warp, clock_of(warp)); });
}

void sync_named(int barrier, int threads, Site site) { arrive_at_named(barrier, threads, true, site); }
void arrive_named(int barrier, int threads, Site site) { arrive_at_named(barrier, threads, false, site); }
void sync_block(Site site) { sync_named(0, block_threads(), site); }

bool all_in_block(bool value, Site site) {
  emulator::Thread& thread = emulator::at(site);
  // No thread is more than one vote ahead of another, so two words are enough.
  const int vote = ++thread.votes;
  int& last_lost = thread.block.lost_votes.at(vote % 2);
  if (!value) last_lost = vote;
  sync_block(site);
  return last_lost != vote;
}

void sync_cluster(Site site) {
  emulator::Thread& thread = emulator::at(site);
  arrive_at_cluster(thread, thread.view);
  wait_for_cluster(site);
}

void arrive_in_cluster(Site site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::View released{thread.view.actor, thread.view.clock.of_shared_memory(), thread.view.own};
  released.own.done(Space::global) = released.own.fenced(Space::global) = 0;
  arrive_at_cluster(thread, released);
}

void wait_for_cluster(Site site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Cluster& cluster = thread.block.cluster;
  const std::optional<int> phase = std::exchange(thread.awaited_phase, std::nullopt);
  emulator::require(phase.has_value(), "it waits for its cluster without having arrived");
  while (phase == cluster.phase) cluster.meeting.waiters.wait("the rest of its cluster");
  thread.view.acquire(cluster.ended);
}

}  // namespace tileweft::detail::ptx
