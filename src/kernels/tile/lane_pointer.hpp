#pragma once

#include <array>
#include <bit>

#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::warp {

/// Warp-wide: the pointer that `lane` passes. A warp can thus compute 32 addresses at once, and share them.
template <class Byte>
TILEWEFT_DEVICE Byte* pointer_of_lane(Byte* own, int lane) {
  const auto [low, high] = std::bit_cast<std::array<int, 2>>(own);
  return std::bit_cast<Byte*>(std::array{ptx::broadcast(low, lane), ptx::broadcast(high, lane)});
}

}  // namespace tileweft::detail::warp
