#pragma once

#include "attention/common/geometry.hpp"

namespace tileweft::detail::attention {

/// The causal and sliding-window mask: a band of visible keys along the diagonal.
struct Mask {
  static constexpr std::int64_t unbounded = std::int64_t{1} << 32;

  std::int64_t left = unbounded;
  std::int64_t right = unbounded;
  bool top_left = false;

  /// The keys that a query's band covers, before they are clamped to those that exist.
  [[nodiscard]] constexpr Range reach(int query, int queries, const Span& keys) const {
    const std::int64_t own = std::int64_t{query} + (top_left ? 0 : keys.length - queries) + keys.later;
    return {own - left, own + right + 1};
  }

  /// The keys that any query from `first` to `last` sees.
  [[nodiscard]] constexpr Range visible(int first, int last, int queries, const Span& keys) const {
    const auto bounded = [&](std::int64_t key) {
      return std::min(std::max(key, std::int64_t{0}), std::int64_t{keys.length});
    };
    return {bounded(reach(first, queries, keys).begin), bounded(reach(last, queries, keys).end)};
  }
};

}  // namespace tileweft::detail::attention
