#pragma once

#include "attention/setting.hpp"
#include "runtime/arguments.hpp"
#include "tileweft/attention.hpp"

namespace tileweft::detail {

inline constexpr int max_head_size = 256;

struct AttentionProblem : AttentionSetting {
  Stack q;
  Stack k;
  Stack v;
  float scale = 1;
  float softcap = 0;

  /// Whether there is no row to compute.
  [[nodiscard]] bool empty() const { return sequences == 0 || queries.heads == 0 || queries.tokens == 0; }
  /// No fewer than the tiles of `rows` queries that it has, whatever the sequences' lengths.
  [[nodiscard]] double tile_bound(int rows) const;
};

AttentionProblem check_attention(Arguments& arguments, const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                 const Tensor& o, const AttentionOptions& options);

/// Throws unless these starts, which the host can read, rise from 0 or more to at most the tokens that there are.
void require_valid_starts(const Arguments& arguments, const AttentionSetting& setting);

}  // namespace tileweft::detail
