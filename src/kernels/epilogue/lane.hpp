#pragma once

#include "runtime/driver/tier.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {

/// The lane index, for an epilogue's swizzled addresses. On the portable tier it is hidden from the compiler, which
/// would otherwise hoist those addresses out of the loop over tiles, where there are no registers to keep them.
template <Tier T>
TILEWEFT_DEVICE int epilogue_lane() {
  return T == Tier::sm90 ? ptx::lane_index() : ptx::opaque(ptx::lane_index()) & (warp_size - 1);
}

}  // namespace tileweft::detail
