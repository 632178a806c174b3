// The kernels of a stream never overlap here. But under PDL a thread knows of the previous kernel's accesses only once
// it has waited, so the race detector reports what an overlap would break.

#include "tileweft/detail/ptx/dependency.hpp"

#include <algorithm>
#include <utility>

#include "tests/emulator/machine.hpp"
#include "tileweft/detail/ptx/annotations.hpp"

namespace tileweft::detail::ptx {

void wait_for_earlier_kernel(Site site) {
  emulator::Thread& thread = emulator::at(site);
  if (!std::exchange(thread.has_waited_for_earlier_kernel, true)) thread.view.acquire(thread.block.grid.before);
}

void let_next_kernel_start(Site site) {
  const emulator::Thread& thread = emulator::at(site);
  thread.block.grid.has_let_next_kernel_start = true;
  thread.block.lets_next_kernel_start_first |= !thread.has_waited_for_earlier_kernel;
}

void expect_only_constants(Site site) { emulator::at(site).loads_constants = true; }
void run_beside_earlier_kernel(Site site) { emulator::at(site).runs_beside_earlier_kernel = true; }
void expect_races() { emulator::suspend_race_reports(); }

void prefetch_line(const std::byte* global, Site site) {
  emulator::check_global(emulator::at(site).block.grid.gpu, global, 1);
}

void discard_line(std::byte* global, Site site) {
  emulator::require(reinterpret_cast<std::uintptr_t>(global) % 128 == 0, "a discarded line is not aligned");
  emulator::at(site).touch(global, 128, emulator::Way::write, site);
  std::fill_n(global, 128, std::byte{0xFF});
}

}  // namespace tileweft::detail::ptx
