#pragma once

#include "attention/common/mask.hpp"

namespace tileweft::detail::attention {

/// How a dot product of a query and a key becomes an unnormalised probability: 2^(factor * prepare(product)).
struct ScoreParams {
  enum class Prepare : std::uint8_t {
    nothing,
    scale,  ///< Multiply by `inner`.
    cap,    ///< Multiply by `inner`, then take tanh: the softcap.
  };

  Prepare prepare;
  float inner;
  float factor;  ///< Positive, so that it keeps the scores' order.
};

/// All of a problem but q, k and v, which kernels read through tensor maps. It is passed to kernels as it is.
struct AttentionSetting {
  int sequences = 0;
  Side queries{};
  Side keys{};
  Mask mask;
  ScoreParams scores{};
  Stack o;
  Matrix lse;    ///< [layer][head][token]. It may have no data.
  Matrix sinks;  ///< The attention sinks: one row, or no data.

  [[nodiscard]] constexpr int key_head(int head) const { return head / (queries.heads / keys.heads); }
};

}  // namespace tileweft::detail::attention
