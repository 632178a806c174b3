#pragma once

#include "attention/common/geometry.hpp"

namespace tileweft::detail::attention {

/// Which keys a query sees, for every back end: those that exist and lie in a band around the query's position. The
/// causal mask and the sliding window are both such bands.
///
/// A mask answers with a range of keys, so that no back end loads a key outside that range. Whatever hides single keys
/// inside the range is a score change that returns minus infinity: see `ScoreChange`.
struct Mask {
  static constexpr std::int64_t unbounded = std::int64_t{1} << 32;

  std::int64_t left = unbounded;
  std::int64_t right = unbounded;
  bool top_left = false;

  /// The key that a query lines up with, in a sequence of `queries` queries. That key need not exist.
  [[nodiscard]] constexpr std::int64_t position(int query, int queries, const Span& keys) const {
    return std::int64_t{query} + (top_left ? 0 : keys.length - queries) + keys.later;
  }

  /// The keys that a query's band covers, before they are clamped to those that exist. The next query's band is one
  /// key further on.
  [[nodiscard]] constexpr Range reach(int query, int queries, const Span& keys) const {
    const std::int64_t own = position(query, queries, keys);
    return {own - left, own + right + 1};
  }

  /// The keys that any query from `first` to `last` sees.
  [[nodiscard]] constexpr Range visible(int first, int last, int queries, const Span& keys) const {
    const auto bounded = [&](std::int64_t key) {
      return std::min(std::max(key, std::int64_t{0}), std::int64_t{keys.length});
    };
    return {bounded(reach(first, queries, keys).begin), bounded(reach(last, queries, keys).end)};
  }

  /// The keys that one query sees.
  [[nodiscard]] constexpr Range operator()(int query, int queries, const Span& keys) const {
    return visible(query, query, queries, keys);
  }
};

}  // namespace tileweft::detail::attention
