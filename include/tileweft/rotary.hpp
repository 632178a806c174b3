#pragma once

#include <cstdint>
#include <optional>

#include "tileweft/norm.hpp"

namespace tileweft {

/// The rotary position embedding (RoPE) of some tokens, and the norms that some models apply to each head before it.
///
/// The first `size` columns of a head form pairs (x, y), each of which becomes (x cos - y sin, y cos + x sin). All
/// arithmetic is fp32, and is rounded once.
struct Rotary {
  /// [B or 1, S, size / 2] with a value for each pair, or [B or 1, S, size] with one for each column, as transformers
  /// makes them. Both have one shape, and one type: f16, bf16 or f32.
  ConstTensor cos;
  ConstTensor sin;
  /// An even number. Unset: the head size.
  std::optional<std::int64_t> size = std::nullopt;
  /// Whether a pair is two neighbours, as in GPT-J. Otherwise it is columns i and i + size / 2, as in Llama.
  bool interleaved = false;
  std::optional<RmsNorm> q_norm = std::nullopt;
  std::optional<RmsNorm> k_norm = std::nullopt;
};

/// Applies `rotary` to `q` [B, S, Hq, D] and `k` [B, S, Hkv, D], which are both f16 or both bf16, with any strides and
/// D up to 256. Each result has the shape and type of its input, and may be that input itself.
TILEWEFT_API void rotate(const ConstTensor& q, const ConstTensor& k, const Rotary& rotary, const Tensor& rotated_q,
                         const Tensor& rotated_k, const Launch& launch = {});

}  // namespace tileweft
