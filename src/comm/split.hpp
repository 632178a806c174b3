#pragma once

#include <algorithm>

#include "tileweft/tensor.hpp"

namespace tileweft::detail::comm {

/// The rule of `shard_range`, and its inverse. Kernels use it with `int`.
template <class Integer>
class Split {
 public:
  Split() = default;
  constexpr Split(Integer size, int ranks) : size_(size), base_(size / ranks), longer_(size % ranks) {}

  [[nodiscard]] constexpr Integer size() const { return size_; }
  [[nodiscard]] constexpr Integer longest() const { return longer_ > 0 ? base_ + 1 : base_; }
  [[nodiscard]] constexpr Integer begin(int rank) const { return rank * base_ + std::min(Integer{rank}, longer_); }
  [[nodiscard]] constexpr Integer end(int rank) const { return begin(rank + 1); }
  [[nodiscard]] constexpr Range range(int rank) const { return {begin(rank), end(rank)}; }

  /// The rank that holds `index`, which must be below `size()`.
  [[nodiscard]] constexpr int owner(Integer index) const {
    const bool in_longer = index < longer_ * (base_ + 1);
    return static_cast<int>((in_longer ? index : index - longer_) / (in_longer ? base_ + 1 : base_));
  }

 private:
  Integer size_ = 0;
  Integer base_ = 0;
  Integer longer_ = 0;  ///< Shards that hold one item more than `base_`.
};

}  // namespace tileweft::detail::comm
