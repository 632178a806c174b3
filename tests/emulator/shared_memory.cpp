#include "tests/emulator/shared_memory.hpp"

#include <algorithm>
#include <cstring>

namespace tileweft::emulator {

// Spare pages at the end make a small overrun land in memory that is known to be ours.
SharedMemory::SharedMemory(std::size_t bytes)
    : bytes_(bytes), pages_(bytes / sizeof(Page) + 16), shadow_(Space::shared, bytes) {
  std::memset(data(), 0xFF, bytes);
}

std::uint32_t SharedMemory::offset_of(const void* pointer) const {
  require(is_near(pointer), "{} is not in this block's shared memory", pointer);
  return static_cast<const std::byte*>(pointer) - pages_.front().bytes.data();
}

void SharedMemory::check_bounds(std::uint32_t offset, std::size_t bytes) const {
  require(offset + bytes <= bytes_, "an access at byte {} of shared memory is out of bounds", offset);
}

void SharedMemory::touch(std::uint32_t offset, std::size_t bytes, const Access& access, const View& view) {
  check_bounds(offset, bytes);
  shadow_.touch(offset, bytes, access, view);
}

std::byte* SharedMemory::touch(std::uint32_t offset, BulkAccess& access) {
  check_bounds(offset, unit);
  access.touch(shadow_, offset, unit);
  return data() + offset;
}

void SharedMemory::begin_load(std::uint32_t offset) {
  check_bounds(offset, unit);
  ++loads_;
  std::memset(data() + offset, 0xFF, unit);
}

void SharedMemory::end_load(std::uint32_t offset, std::span<const std::byte> bytes, BulkAccess& write) {
  --loads_;
  std::byte* const to = touch(offset, write);
  std::fill(std::ranges::copy(bytes, to).out, to + unit, std::byte{0});
}

}  // namespace tileweft::emulator
