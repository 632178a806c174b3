#include "comm/heap/heap.hpp"

#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"

namespace tileweft::detail::comm {
namespace {

std::size_t padded(std::size_t bytes) { return round_up(std::max<std::size_t>(bytes, 1), memory_alignment); }

}  // namespace

std::optional<std::size_t> Heap::take(std::size_t bytes, const std::weak_ptr<const void>& holder) {
  bytes = padded(bytes);
  std::size_t end = bytes_ / memory_alignment * memory_alignment;
  for (auto below = blocks_.rbegin(); below != blocks_.rend() && below->first + below->second.bytes + bytes > end;
       ++below)
    end = below->first;
  if (staged_ + bytes > end) return std::nullopt;
  blocks_.emplace(end - bytes, Block{bytes, holder});
  return end - bytes;
}

std::size_t Heap::bytes_with(std::size_t block_bytes) const {
  return round_up(staged_, memory_alignment) + padded(block_bytes) +
         round_up(bytes_ - staging_bytes(), memory_alignment);
}

std::vector<std::uint8_t> Heap::holdings() const {
  std::vector<std::uint8_t> holdings;
  holdings.reserve(blocks_.size());
  for (const auto& [offset, block] : blocks_) holdings.push_back(block.holder.expired() ? 0 : 1);
  return holdings;
}

void Heap::reclaim(std::span<const std::uint8_t> all_holdings) {
  const std::size_t count = blocks_.size();
  auto block = blocks_.begin();
  for (std::size_t number = 0; number < count; ++number) {
    bool is_held = false;
    for (std::size_t at = number; at < all_holdings.size(); at += count) is_held = is_held || all_holdings[at] != 0;
    block = is_held ? std::next(block) : blocks_.erase(block);
  }
}

}  // namespace tileweft::detail::comm
