#include "tileweft/detail/ptx/async_copy.hpp"

#include <utility>

#include "tests/emulator/machine.hpp"

namespace tileweft::detail::ptx {
namespace {

using emulator::BulkAccess;
using emulator::Way;

/// The accesses are checked against what the thread knew when it started each copy.
void land(emulator::Block& block, std::span<const emulator::Thread::Copy> copies, emulator::Actor actor) {
  for (const auto& [to, from, view, site] : copies) {
    BulkAccess read({actor, site, Way::read}, view);
    BulkAccess write({actor, site, Way::write}, view);
    emulator::touch_global(from, read);
    block.shared.end_load(to, from, write);
  }
}

}  // namespace

void copy_async_part(Vector& shared, const std::byte* global, int bytes, Site site) {
  emulator::Thread& thread = emulator::at(site);
  const std::uint32_t offset = thread.block.shared.offset_of(&shared);
  emulator::require(bytes >= 0 && bytes <= int{sizeof shared}, "a copy has {} bytes", bytes);
  if (bytes > 0) {
    emulator::require(std::bit_cast<std::uintptr_t>(global) % sizeof shared == 0, "a copy's source is misaligned");
    thread.check_access(global, bytes, Way::read);
  }
  thread.block.shared.begin_load(offset);
  thread.copies.push_back({offset, {global, static_cast<std::size_t>(bytes)}, thread.view.snapshot(), site});
}

void commit_copies(Site site) {
  emulator::Thread& thread = emulator::at(site);
  thread.copy_groups.push_back(std::exchange(thread.copies, {}));
}

void wait_for_groups(std::size_t pending, const Site& site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::yield();
  for (; thread.copy_groups.size() > pending; thread.copy_groups.pop_front()) {
    if (thread.copy_groups.front().empty()) continue;
    land(thread.block, thread.copy_groups.front(), thread.view.actor);
    thread.view.own = thread.view.own.joined(emulator::Progress::until(emulator::now()));
  }
}

void arrive_after_copies(Mbarrier& barrier, Site site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::Block& block = thread.block;
  emulator::Mbarrier& landed = block.mbarrier(block.shared.offset_of(&barrier), thread);
  emulator::defer(block.grid, [&block, &landed, copies = std::exchange(thread.copies, {})] {
    land(block, copies, landed.copies);
    landed.update(1, 0);
  });
}

}  // namespace tileweft::detail::ptx
