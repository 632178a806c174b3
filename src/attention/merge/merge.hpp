#pragma once

#include "attention/common/setting.hpp"
#include "runtime/device.hpp"

namespace tileweft::detail::attention {

/// Results over separate keys, which lie at regular steps.
struct MergeParams {
  AttentionSetting setting;  ///< Only its outputs, its sinks, and the numbers of sequences, tokens and heads count.
  int parts;
  Stack first_o;
  Matrix first_lse;
  std::int64_t o_step_bytes;
  std::int64_t lse_step_bytes;
  bool o_is_aligned = false;

  /// Of four columns, in a row. The first also sees to the log-sum-exp.
  [[nodiscard]] constexpr int quads() const {
    return std::max(ceil_div(static_cast<int>(first_o.first.columns), 4), 1);
  }
  [[nodiscard]] constexpr std::int64_t rows() const {
    return std::int64_t{setting.sequences} * setting.queries.tokens * setting.queries.heads;
  }
};

/// On either back end.
void merge_parts(const Queue& queue, MergeParams params);

}  // namespace tileweft::detail::attention
