#pragma once

#include "norm/setting.hpp"
#include "runtime/activation.hpp"
#include "runtime/output.hpp"

// What the host and both GEMV kernels agree on. A GEMV is a GEMM for a few tokens, in which each SM takes some outputs
// through all of K, so that no sum crosses blocks.

namespace tileweft::detail {

inline constexpr int most_gemv_tokens = 8;
inline constexpr int gemv_shared_bytes = 227 << 10;

/// The stages that a GEMV fills before the previous kernel has ended. More would only delay that kernel's weights.
inline constexpr int gemv_early_stages = 2;

/// Half of an SM. Within a model's layers each kernel takes one, so that the next can begin to load meanwhile.
///
/// Blocks start wherever there is room, and a kernel takes twice as long if two of its blocks share an SM. So one kind
/// of half has over half of the shared memory, and the other over half of the registers. Kernels with a norm take the
/// first kind, since in a decoder layer they alternate with the others.
struct SmHalf {
  int shared_bytes;
  int registers;

  static constexpr SmHalf of(bool has_norm) {
    return has_norm ? SmHalf{114 << 10, 28 << 10} : SmHalf{112 << 10, 36 << 10};
  }
  [[nodiscard]] constexpr int register_limit(int threads) const { return registers / threads / 8 * 8; }
};

/// The tokens, which every block keeps in shared memory. With a norm, one more row holds its weights, and after that
/// come the warps' sums of squares.
struct GemvInput {
  static constexpr int most_warps = 16;

  const std::byte* data = nullptr;
  std::int64_t row_bytes = 0;
  int bytes = 0;  ///< Of one token.
  int tokens;
  int pitch;   ///< The bytes of a row in shared memory. Its last vector is unused, so rows start in different banks.
  int at = 0;  ///< Where the rows start there.
  bool is_early = false;  ///< Whether the weights are loaded before the previous kernel has ended.
  bool has_norm;
  NormSetting norm = {};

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
