#pragma once

#include <cstddef>
#include <memory>
#include <optional>

// All emulated GPU memory comes from one range of addresses. No address is used twice, and gaps lie between
// allocations.

namespace tileweft::emulator {

inline constexpr int gpu_count = 2;
/// The owner of pinned memory.
inline constexpr int host = -1;

/// The memory starts full of NaN. It is freed without waiting for any kernel.
std::shared_ptr<std::byte> allocate_global(int owner, std::size_t bytes);
std::optional<int> owner_of(const void* pointer);
void allow_peer_access(int gpu, int peer);

/// Reports a fault unless these bytes lie in one live allocation that `gpu` can reach.
void check_global(int gpu, const void* pointer, std::size_t bytes);

}  // namespace tileweft::emulator
