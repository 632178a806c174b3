#pragma once

#include "attention/common/setting.hpp"
#include "runtime/device.hpp"

namespace tileweft::detail::attention {

/// Attention results over separate sets of keys, the *parts*, which lie a fixed number of bytes apart.
struct MergeParams {
  /// Only the outputs, the attention sinks and the numbers of sequences, tokens and heads are used.
  AttentionSetting setting;
  int parts;
  Stack first_o;
  Matrix first_lse;
  std::int64_t o_step_bytes;
  std::int64_t lse_step_bytes;
  bool o_is_aligned = false;

  /// The `Quad`s in a row. There is at least one, since the first also writes the log-sum-exp.
  [[nodiscard]] constexpr int quads() const {
    return std::max(ceil_div(static_cast<int>(first_o.first.columns), 4), 1);
  }
  [[nodiscard]] constexpr std::int64_t rows() const {
    return std::int64_t{setting.sequences} * setting.queries.tokens * setting.queries.heads;
  }
};

/// Merges on the CPU or on a GPU.
void merge_parts(const Queue& queue, MergeParams params);

}  // namespace tileweft::detail::attention
