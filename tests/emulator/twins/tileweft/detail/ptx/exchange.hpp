#pragma once

#include "tileweft/detail/ptx/clock.hpp"

namespace tileweft::detail::ptx {

inline void post(Vector& global, const Vector& value) {
  global = value;
  emulator::pollers().wake();
}

inline Vector peek(const Vector& global) { return global; }
inline void before_peeking_again(Site site = Site::current()) { pause(0, site); }

}  // namespace tileweft::detail::ptx
