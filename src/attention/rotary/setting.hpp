#pragma once

#include <array>
#include <optional>
#include <string>

#include "attention/kv_cache/cache.hpp"
#include "norm/setting.hpp"
#include "tileweft/detail/hardware_types.hpp"

// What the host, the rotation's own kernel and the decode kernel's prologue agree on.

namespace tileweft::detail::attention {

/// The angles of a checked `Rotary`. A head's columns are taken in pairs, those that do not turn too.
struct Angles {
  Matrix cos;  ///< A batch for each sequence, and a row for each token.
  Matrix sin;
  int size;
  bool interleaved;

  [[nodiscard]] constexpr bool turns(int pair) const { return 2 * pair < size; }
  /// The head's column for `side` 0 or 1 of a pair.
  [[nodiscard]] constexpr int column(int pair, int side) const {
    return interleaved || !turns(pair) ? 2 * pair + side : pair + side * (size / 2);
  }
  [[nodiscard]] constexpr int table_column(int pair, int side) const {
    return cos.columns == size ? column(pair, side) : pair;
  }
};

/// Turns a pair. `cos` and `sin` have a value for each of its sides.
constexpr std::array<float, 2> turned(std::array<float, 2> pair, std::array<float, 2> cos, std::array<float, 2> sin) {
  return {pair[0] * cos[0] - pair[1] * sin[0], pair[1] * cos[1] + pair[0] * sin[1]};
}

/// The queries, keys or values of the new tokens, and where they go.
struct HeadSet {
  RowSource from;
  RowSource to;
  int heads;
  std::optional<NormSetting> norm = std::nullopt;
  bool turns = true;
  bool is_cached = false;  ///< Whether `to` is a cache, and not shaped like `from`.
};

struct RotateParams {
  static constexpr int group_heads = 4;  ///< A warp takes so many heads of one token, which share its angles.

  static std::string kernel(Half type, int columns) {
    return std::string(type == Half::f16 ? "rotate_f16_d" : "rotate_bf16_d") + (columns <= 128 ? "128" : "256");
  }

  Angles angles;
  HeadSet q;
  HeadSet k;
  HeadSet v;  ///< It has no heads unless there is a cache.
  Cache cache;
  int sequences;
  int tokens;

  [[nodiscard]] static constexpr int groups_of(const HeadSet& set) { return ceil_div(set.heads, group_heads); }
  [[nodiscard]] constexpr int groups() const { return groups_of(q) + groups_of(k) + groups_of(v); }

  /// The row of the first head that receives a token of `set`, or null if the cache has no place for it.
  [[nodiscard]] constexpr std::byte* target(const HeadSet& set, int sequence, int token) const {
    if (!set.is_cached) return set.to.row(sequence, 0, token);
    const Span span = cache.span(sequence);
    const int key = span.length - tokens + token;
    const int page = span.is_valid ? cache.page_of(sequence, key) : -1;
    return cache.has_page(page) ? set.to.row(page, 0, cache.row_of(key)) : nullptr;
  }
};

}  // namespace tileweft::detail::attention
