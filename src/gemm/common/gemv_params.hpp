#pragma once

#include "norm/setting.hpp"
#include "runtime/activation.hpp"
#include "runtime/output.hpp"

// What the host and both GEMV kernels agree on. A GEMV is a GEMM for a few tokens, in which each SM takes some outputs
// through all of K, so that no sum crosses blocks.

namespace tileweft::detail {

inline constexpr int most_gemv_tokens = 8;
inline constexpr int gemv_shared_bytes = 227 << 10;

/// The tokens, which every block keeps in shared memory. With a norm, one more row holds its weights, and after that
/// come the warps' sums of squares.
struct GemvInput {
  static constexpr int most_warps = 16;

  const std::byte* data;
  std::int64_t row_bytes;
  int bytes;  ///< Of one token.
  int tokens;
  int pitch;      ///< The bytes of a row in shared memory. Its last vector is unused, so rows start in different banks.
  int at = 0;     ///< Where the rows start there.
  bool is_early;  ///< Whether the weights are loaded before the previous kernel has ended.
  bool has_norm;
  NormSetting norm;
  int lead = 0;

  [[nodiscard]] constexpr int shared_bytes() const {
    return tokens * pitch + (has_norm ? pitch + tokens * most_warps * int{sizeof(float)} : 0);
  }
};

struct GemvResult {
  float alpha;
  Activate function;
  bool is_gated;  ///< Whether each pair of sums is a gate and its up.
  Output output;
};

}  // namespace tileweft::detail
