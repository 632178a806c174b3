#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

inline std::uint64_t nanoseconds() { return emulator::clock_nanoseconds(); }

inline void pause(std::uint32_t /*nanoseconds*/, Site site = Site::current()) {
  emulator::at(site);
  emulator::pollers().wait("a signal");
}

inline void rest(std::uint32_t nanoseconds) { emulator::clock_nanoseconds() += nanoseconds; }

}  // namespace tileweft::detail::ptx
