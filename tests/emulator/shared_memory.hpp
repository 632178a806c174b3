#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/emulator/races/shadow.hpp"

namespace tileweft::emulator {

/// One block's shared memory, which starts full of NaN.
class SharedMemory {
 public:
  /// The address of its first byte, as on an H100.
  static constexpr std::uint32_t base_address = 1024;
  /// Asynchronous instructions move whole units of this many bytes.
  static constexpr std::uint32_t unit = 16;

  explicit SharedMemory(std::size_t bytes);

  [[nodiscard]] std::byte* data() { return pages_.front().bytes.data(); }
  /// Whether `pointer` is in it or near enough to be meant for it.
  [[nodiscard]] bool is_near(const void* pointer) const {
    return std::bit_cast<std::uintptr_t>(pointer) - std::bit_cast<std::uintptr_t>(pages_.data()) <
           pages_.size() * sizeof(Page);
  }
  [[nodiscard]] std::uint32_t offset_of(const void* pointer) const;
  /// Where the 128-byte swizzle puts the byte that would lie at `offset`.
  static constexpr std::uint32_t swizzled(std::uint32_t offset) { return offset ^ (offset >> 7U & 7U) << 4U; }

  /// Checks the bounds of an access, and looks for races.
  void touch(std::uint32_t offset, std::size_t bytes, const Access& access, const View& view);
  /// Likewise, for one unit. Returns its address.
  std::byte* touch(std::uint32_t offset, BulkAccess& access);

  /// Starts an asynchronous load of one unit, which holds NaN until it ends.
  void begin_load(std::uint32_t offset);
  /// Ends it. The unit is filled up with zeros.
  void end_load(std::uint32_t offset, std::span<const std::byte> bytes, BulkAccess& write);
  [[nodiscard]] bool is_being_loaded() const { return loads_ > 0; }

 private:
  struct alignas(1024) Page {
    std::array<std::byte, 1024> bytes;
  };

  void check_bounds(std::uint32_t offset, std::size_t bytes) const;

  std::size_t bytes_;
  std::vector<Page> pages_;
  Shadow shadow_;
  int loads_ = 0;
};

}  // namespace tileweft::emulator
