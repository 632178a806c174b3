#pragma once

#include "attention/common/geometry.hpp"

namespace tileweft::detail::attention {

/// Turns products into the exponents of 2 whose powers are the weights: `factor` times the product, after `prepare`.
struct ScoreParams {
  enum class Prepare : std::uint8_t {
    nothing,
    scale,  ///< Multiply by `inner`.
    cap,    ///< That, then tanh.
  };

  Prepare prepare;
  float inner;
  float factor;  ///< Positive, so that it keeps the scores' order.
};

/// All but the tensors that the copy engine reads. Kernels take this as it is.
struct AttentionSetting {
  int sequences = 0;
  Side queries{};
  Side keys{};
  Band band;
  ScoreParams scores{};
  Stack o;
  Matrix lse;    ///< Its batches are layers, and its rows heads. It may have no data.
  Matrix sinks;  ///< One row, or no data.

  [[nodiscard]] constexpr int key_head(int head) const { return head / (queries.heads / keys.heads); }
};

}  // namespace tileweft::detail::attention
