#pragma once

#include <utility>

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

inline void copy_async(Vector& shared, const std::byte* global, bool exists, Site site = Site::current()) {
  emulator::Thread& thread = emulator::at(site);
  const std::uint32_t offset = thread.block.shared.offset_of(&shared);
  if (exists) {
    emulator::require(std::bit_cast<std::uintptr_t>(global) % sizeof shared == 0, "a copy's source is misaligned");
    thread.check_access(global, sizeof shared);
  }
  thread.block.shared.begin_load(offset);
  thread.copies.push_back({offset, {global, exists ? sizeof shared : 0}});
}

inline void arrive_after_copies(Mbarrier& barrier, Site site = Site::current()) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Block& block = thread.block;
  emulator::Mbarrier& landed = block.mbarrier(block.shared.offset_of(&barrier));
  emulator::defer(block.grid, [&block, &landed, copies = std::exchange(thread.copies, {})] {
    for (const auto& [offset, bytes] : copies) block.shared.end_load(offset, bytes);
    landed.update(1, 0);
  });
}

inline void wait_for_copies(Site site = Site::current()) {
  emulator::yield();
  emulator::Thread& thread = emulator::at(site);
  for (const auto& [offset, bytes] : std::exchange(thread.copies, {})) {
    thread.block.shared.end_load(offset, bytes);
    thread.block.shared.access(offset, sizeof(Vector), &thread.unfenced);
  }
}

}  // namespace tileweft::detail::ptx
