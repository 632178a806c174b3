#pragma once

#include <utility>

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

inline void copy_async_part(Vector& shared, const std::byte* global, int bytes, Site site = Site::current()) {
  emulator::Thread& thread = emulator::at(site);
  const std::uint32_t offset = thread.block.shared.offset_of(&shared);
  emulator::require(bytes >= 0 && bytes <= int{sizeof shared}, "a copy has {} bytes", bytes);
  if (bytes > 0) {
    emulator::require(std::bit_cast<std::uintptr_t>(global) % sizeof shared == 0, "a copy's source is misaligned");
    thread.check_access(global, bytes);
  }
  thread.block.shared.begin_load(offset);
  thread.copies.push_back({offset, {global, static_cast<std::size_t>(bytes)}});
}

inline void copy_async(Vector& shared, const std::byte* global, bool exists, Site site = Site::current()) {
  copy_async_part(shared, global, exists ? sizeof shared : 0, site);
}

inline void copy_async_once(Vector& shared, const std::byte* global, bool exists, Site site = Site::current()) {
  copy_async(shared, global, exists, site);
}

inline void commit_copies(Site site = Site::current()) {
  emulator::Thread& thread = emulator::at(site);
  thread.copy_groups.push_back(std::exchange(thread.copies, {}));
}

template <int Pending>
void wait_for_groups(Site site = Site::current()) {
  emulator::yield();
  emulator::Thread& thread = emulator::at(site);
  for (; thread.copy_groups.size() > Pending; thread.copy_groups.pop_front()) {
    for (const auto& [offset, bytes] : thread.copy_groups.front()) {
      thread.block.shared.end_load(offset, bytes);
      thread.block.shared.access(offset, sizeof(Vector), &thread.unfenced);
    }
  }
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
  commit_copies(site);
  wait_for_groups<0>(site);
}

}  // namespace tileweft::detail::ptx
