#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft {

/// How queries line up with keys for the causal mask and the window, when their numbers differ.
enum class Anchor : std::uint8_t {
  bottom_right,  ///< The last query is at the last key, as when the keys include a cache.
  top_left,      ///< The first query is at the first key, as in PyTorch.
};

/// How many keys a query sees on each side of its own position, which it also sees. -1 means no limit.
struct SlidingWindow {
  std::int64_t left = -1;
  std::int64_t right = -1;
};

/// How sequences of different lengths lie in a tensor of [total, H, D].
enum class Packing : std::uint8_t {
  tokens,  ///< Token by token, as the shape says.
  heads,   ///< The memory of each sequence holds [H, length, D] instead.
};

/// Sequences of different lengths, end to end. Sequence i is the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`.
/// Tokens outside every sequence are neither read nor written.
struct Varlen {
  ConstTensor cu_seqlens_q;  ///< [B + 1], i32, on the device of `q`.
  ConstTensor cu_seqlens_k;
  Packing packing = Packing::tokens;
};

/// How a GPU's tiles of queries are assigned to thread blocks. The choice changes no result.
enum class AttentionScheduler : std::uint8_t {
  automatic,
  individual,  ///< A block for each tile. Under a limit on SMs, it acts as `persistent`.
  persistent,  ///< A block for each SM, which takes tiles until none is left.
};

struct AttentionOptions {
  /// Multiplies q * k^T, and may be any finite number. Unset: 1 / sqrt(Dqk).
  std::optional<float> scale = std::nullopt;
  /// The same as a `window.right` of 0.
  bool causal = false;
  SlidingWindow window = {};
  Anchor anchor = Anchor::bottom_right;
  /// If positive, each scaled score s becomes softcap * tanh(s / softcap).
  float softcap = 0.0F;
  /// Attention sinks, [Hq]: for each head, one more logit, unscaled, which adds only to the softmax's denominator.
  std::optional<ConstTensor> sinks = std::nullopt;
  /// Receives each row's log-sum-exp, as a natural logarithm in f32: [B, Hq, Sq], or [Hq, total] with `varlen`.
  std::optional<Tensor> lse = std::nullopt;
  std::optional<Varlen> varlen = std::nullopt;
  AttentionScheduler scheduler = AttentionScheduler::automatic;
};

/// o = softmax(scale * q * k^T) * v, for each sequence and head.
///
/// `q` is [B, Sq, Hq, Dqk], `k` is [B, Sk, Hkv, Dqk], `v` is [B, Sk, Hkv, Dv] and `o` is [B, Sq, Hq, Dv]. With
/// `varlen`, one dimension of tokens stands for B and S. Hkv must divide Hq, and head sizes are at most 256. The inputs
/// are all f16 or all bf16; `o` is f16, bf16 or f32. Any strides work. A row that sees no key is 0.
TILEWEFT_API void attention(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                            const AttentionOptions& options = {}, const Launch& launch = {});

/// The workspace that `attention` needs for these arguments. It is 0 when every head of every token of the inputs is
/// contiguous and starts at a multiple of 16 bytes, and no stride is negative.
TILEWEFT_API std::size_t attention_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                                   const Tensor& o, const AttentionOptions& options = {});

}  // namespace tileweft
