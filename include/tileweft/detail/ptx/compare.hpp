#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// Comparisons between the lanes of a warp, from Ampere on. All 32 lanes must reach them together.

namespace tileweft::detail::ptx {

TILEWEFT_DEVICE std::uint32_t largest_of_lanes(std::uint32_t value) { return __reduce_max_sync(~0U, value); }

/// A bit for each lane that passes true.
TILEWEFT_DEVICE std::uint32_t lanes_with(bool value) { return __ballot_sync(~0U, static_cast<int>(value)); }

}  // namespace tileweft::detail::ptx
