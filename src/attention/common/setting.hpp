#pragma once

#include "attention/common/mask.hpp"
#include "attention/common/score_changes.hpp"

namespace tileweft::detail::attention {

/// All of a problem but q, k and v, which kernels read through tensor maps. It is passed to kernels as it is.
struct AttentionSetting {
  int sequences = 0;
  Side queries{};
  Side keys{};
  Mask mask;
  ScoreChanges scores;
  Stack o;
  Matrix lse;    ///< [layer][head][token]. It may have no data.
  Matrix sinks;  ///< The attention sinks: one row, or no data.

  [[nodiscard]] constexpr int key_head(int head) const { return head / (queries.heads / keys.heads); }
};

}  // namespace tileweft::detail::attention
