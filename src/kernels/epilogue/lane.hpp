#pragma once

#include "runtime/driver/tier.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {

/// The lane, for a sink's swizzled addresses. The compiler would work those out ahead of the loop over tiles, and the
/// portable tier has no registers to keep them in.
template <Tier T>
TILEWEFT_DEVICE int epilogue_lane() {
  return T == Tier::sm90 ? ptx::lane_index() : ptx::opaque(ptx::lane_index()) & (warp_size - 1);
}

}  // namespace tileweft::detail
