#pragma once

#include "tileweft/detail/ptx/clock.hpp"

// On a GPU these are relaxed atomics, which never race. But a `peek` that is not ordered after its `post` may see an
// old value, so here they count as ordinary accesses.

namespace tileweft::detail::ptx {

inline void post(Vector& global, const Vector& value) { global = value; }
inline Vector peek(const Vector& global) { return global; }
inline void before_peeking_again(Site site = Site::current()) { pause(0, site); }

}  // namespace tileweft::detail::ptx
