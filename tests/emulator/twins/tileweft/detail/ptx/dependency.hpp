#pragma once

#include "tests/emulator/global_memory.hpp"
#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

inline void wait_for_earlier_kernel(Site site = Site::current()) {
  emulator::at(site).has_waited_for_earlier_kernel = true;
}

inline void expect_only_constants(Site site = Site::current()) { emulator::at(site).loads_constants = true; }

inline void prefetch_line(const std::byte* global, Site site = Site::current()) {
  emulator::check_global(emulator::at(site).block.grid.gpu, global, 1);
}

inline void discard_line(std::byte* global, Site site = Site::current()) {
  emulator::check_global(emulator::at(site).block.grid.gpu, global, 128);
  emulator::require(reinterpret_cast<std::uintptr_t>(global) % 128 == 0, "a discarded line is not aligned");
  std::fill_n(global, 128, std::byte{0xFF});
}

inline void let_next_kernel_start(Site site = Site::current()) {
  emulator::at(site).block.grid.has_let_next_kernel_start = true;
}

}  // namespace tileweft::detail::ptx
