#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace tileweft::detail::comm {

/// The allocator of a heap, whose state is the same on every rank. Calls stage their data at the heap's start, and
/// blocks of symmetric memory are taken from its end. Space that a call has once used for staging stays reserved, since
/// a CUDA graph may replay the call.
class Heap {
 public:
  explicit Heap(std::size_t bytes) : bytes_(bytes) {}

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// The bytes before the first block, which calls may use.
  [[nodiscard]] std::size_t staging_bytes() const { return blocks_.empty() ? bytes_ : blocks_.begin()->first; }
  /// Reserves `bytes` for staging. They must be at most `staging_bytes()`.
  void stage(std::size_t bytes) { staged_ = std::max(staged_, bytes); }

  /// Returns the new block's offset, or nothing if it does not fit. This rank holds it for as long as `holder` lives.
  std::optional<std::size_t> take(std::size_t bytes, const std::weak_ptr<const void>& holder);
  /// A heap size that would have room for one more block of `block_bytes`.
  [[nodiscard]] std::size_t bytes_with(std::size_t block_bytes) const;

  /// For each block, 1 if this rank still holds it.
  [[nodiscard]] std::vector<std::uint8_t> holdings() const;
  /// Frees the blocks that no rank holds. `all_holdings` is the concatenation of every rank's `holdings()`.
  void reclaim(std::span<const std::uint8_t> all_holdings);

 private:
  struct Block {
    std::size_t bytes;
    std::weak_ptr<const void> holder;
  };

  std::size_t bytes_;
  std::size_t staged_ = 0;
  std::map<std::size_t, Block> blocks_;  ///< By offset.
};

}  // namespace tileweft::detail::comm
