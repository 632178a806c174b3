#pragma once

#include <cstddef>

#include "runtime/driver/driver.hpp"

namespace tileweft::detail {

/// `mapping`, which lets `gpu` reach `bytes` bytes of what may be another GPU's memory. While the result lives,
/// operations on `gpu` take those bytes as operands.
driver::Memory as_peer_memory(int gpu, driver::Memory mapping, std::size_t bytes);

/// Whether `pointer` is in memory of `gpu`, or in a peer's that is mapped for it.
bool can_reach(int gpu, const void* pointer);

}  // namespace tileweft::detail
