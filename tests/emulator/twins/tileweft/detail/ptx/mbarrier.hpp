#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

inline void init(Mbarrier& barrier, int arrivals, Site site = Site::current()) {
  emulator::Block& block = emulator::at(site).block;
  const std::uint32_t offset = block.shared.offset_of(&barrier);
  block.mbarriers[offset] = {
      .name = "the mbarrier at byte " + std::to_string(offset), .arrivals = arrivals, .pending = arrivals};
}

inline void fence_barrier_init() {}

inline void arrive_in_block(Mbarrier& barrier, int block, Site site = Site::current()) {
  const emulator::Block& own = emulator::at(site).block;
  own.cluster.block(block).mbarrier(own.shared.offset_of(&barrier)).update(1, 0);
  emulator::yield();
}

inline void store_in_block(Vector& to, const Vector& value, Mbarrier& barrier, int block, Site site = Site::current()) {
  const emulator::Block& own = emulator::at(site).block;
  const std::uint32_t place = own.shared.offset_of(&to);
  const std::uint32_t credited = own.shared.offset_of(&barrier);
  emulator::Block& target = own.cluster.block(block);
  target.shared.begin_load(place);
  emulator::defer(own.grid, [=, &target] {
    target.shared.end_load(place, std::as_bytes(std::span(value.words)));
    target.mbarrier(credited).update(0, -int{sizeof value});
  });
}

inline void arrive_expecting(Mbarrier& barrier, int bytes, Site site = Site::current()) {
  emulator::Block& block = emulator::at(site).block;
  block.mbarrier(block.shared.offset_of(&barrier)).update(1, bytes);
  emulator::yield();
}

inline void arrive(Mbarrier& barrier, Site site = Site::current()) { arrive_expecting(barrier, 0, site); }

inline void wait(Mbarrier& barrier, int parity, Site site = Site::current()) {
  emulator::Block& block = emulator::at(site).block;
  emulator::Mbarrier& state = block.mbarrier(block.shared.offset_of(&barrier));
  while (state.parity == parity) state.waiters.wait(state.name.c_str());
}

}  // namespace tileweft::detail::ptx
