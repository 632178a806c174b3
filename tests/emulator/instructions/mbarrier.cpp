// An arrival releases and a wait acquires. Their default scope is the block, but like CUTLASS we also rely on them
// between the blocks of a cluster.

#include "tileweft/detail/ptx/mbarrier.hpp"

#include <utility>

#include "tests/emulator/machine.hpp"

namespace tileweft::detail::ptx {
namespace {

void arrive_at(int block, Mbarrier& barrier, int bytes, const Site& site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Block& target = thread.block.cluster.block(block);
  emulator::Mbarrier& state = target.mbarrier(thread.block.shared.offset_of(&barrier), thread);
  if (&target != &thread.block) {
    target.visits.insert_or_assign(thread.view.actor, emulator::Access{thread.view.actor, site, emulator::Way::write});
    thread.view.own.done(emulator::Space::shared) = emulator::now();
  }
  state.arrivals.add(thread.view);
  state.update(1, bytes);
  emulator::yield();
}

}  // namespace

void init(Mbarrier& barrier, int arrivals, Site site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Block& block = thread.block;
  const std::uint32_t offset = block.shared.offset_of(&barrier);
  thread.touch(&barrier, sizeof barrier, emulator::Way::write, site);
  block.mbarriers.insert_or_assign(
      offset, emulator::Mbarrier{.name = "the mbarrier at byte " + std::to_string(offset),
                                 .expected = arrivals,
                                 .pending = arrivals,
                                 .initialisation = {thread.view.actor, site, emulator::Way::write},
                                 .copies = block.actor.unit(emulator::Actor::Unit::copies, offset / sizeof barrier)});
}

/// The initialisation then counts as made at the fence.
void fence_barrier_init(Site site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::tick();
  for (auto& [offset, state] : thread.block.mbarriers) {
    if (state.initialisation.actor != thread.view.actor || std::exchange(state.is_fenced, true)) continue;
    state.initialisation.time = thread.view.own.done(emulator::Space::shared) = emulator::now();
  }
}

void arrive_in_block(Mbarrier& barrier, int block, Site site) { arrive_at(block, barrier, 0, site); }

void arrive_expecting(Mbarrier& barrier, int bytes, Site site) {
  arrive_at(emulator::running()->block.in_cluster(), barrier, bytes, site);
}

void store_in_block(Vector& to, Vector value, Mbarrier& barrier, int block, Site site) {
  const emulator::Thread& thread = emulator::at(site);
  const std::uint32_t place = thread.block.shared.offset_of(&to);
  emulator::Block& target = thread.block.cluster.block(block);
  emulator::Mbarrier& credited = target.mbarrier(thread.block.shared.offset_of(&barrier), thread);
  target.shared.begin_load(place);
  emulator::defer(target.grid, [=, &target, &credited, view = thread.view.snapshot()] {
    emulator::BulkAccess write({credited.copies, site, emulator::Way::write}, view);
    target.shared.end_load(place, std::as_bytes(std::span(value.words)), write);
    credited.update(0, -int{sizeof value});
  });
}

void wait(Mbarrier& barrier, int parity, Site site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Mbarrier& state = thread.block.mbarrier(thread.block.shared.offset_of(&barrier), thread);
  while (state.parity == parity) state.waiters.wait(state.name.c_str());
  thread.view.acquire(state.ended);
}

}  // namespace tileweft::detail::ptx
