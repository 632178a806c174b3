#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <unordered_map>

#include "tests/emulator/races/releases.hpp"
#include "tests/emulator/races/shadow.hpp"

// All emulated GPU memory comes from one range of addresses. No address is used twice, and gaps lie between
// allocations.

namespace tileweft::emulator {

/// The owner of pinned memory.
inline constexpr int host = -1;

struct Allocation {
  std::span<std::byte> bytes;
  int owner;
  std::atomic<std::uint64_t> users;  ///< A bit for each GPU that can reach it.
  Shadow shadow{Space::global, bytes.size()};
  std::unordered_map<const void*, Releases> releases = {};  ///< By the address of the word.

  [[nodiscard]] std::size_t offset_of(const void* pointer) const {
    return static_cast<const std::byte*>(pointer) - bytes.data();
  }
};

/// The memory starts full of NaN. It is freed without waiting for any kernel.
std::shared_ptr<std::byte> allocate_global(int owner, std::size_t bytes);

/// Whether `pointer` is in the range from which allocations come.
bool is_global(const void* pointer);
/// The live allocation that holds `pointer`, or null.
Allocation* find_allocation(const void* pointer);
/// Reports a fault unless these bytes lie in one live allocation that `gpu` can reach.
Allocation& check_global(int gpu, const void* pointer, std::size_t bytes);
/// Looks for races on bytes that have been checked.
void touch_global(std::span<const std::byte> bytes, BulkAccess& access);

}  // namespace tileweft::emulator
