#pragma once

#include "tools/cli/commands.hpp"
#include "tools/cli/inputs.hpp"
#include "tools/harness/attention/attention_data.hpp"

namespace tileweft::cli {

/// What the flags and the tensors say of the sizes that attention and decode share.
struct AttentionSizes {
  const AttentionFlags& flags;
  Size batch{"batch", flags.batch};
  Size heads_q{"num-heads-q", flags.heads_q};
  Size heads_kv{"num-heads-kv", flags.heads_kv};
  Size qk{"head-size-qk", flags.size_qk};
  Size vo{"head-size-vo", flags.size_vo};

  /// All of the problem but its queries and keys.
  [[nodiscard]] harness::AttentionSpec spec(const Inputs& inputs, std::int64_t usual_batch) const;
};

/// Of sequences whose lengths are from half of `mean` to one and a half times it.
std::vector<int> random_starts(std::int64_t batch, std::int64_t mean, std::uint64_t seed);

/// Settles the problem from the flags and the inputs, which must agree, without copying a large tensor.
harness::AttentionSpec describe_attention(const AttentionFlags& flags, const Inputs& inputs, DeviceKind kind);

}  // namespace tileweft::cli
