#pragma once

#include <cstddef>
#include <optional>

#include "tileweft/attention.hpp"
#include "tileweft/rotary.hpp"

namespace tileweft {

class World;

/// Attention over a KV cache, whose lengths and page table are read on the device.
///
/// `q` is [B, Sq, Hq, Dqk] and `o` is [B, Sq, Hq, Dv]. `k` is [B, capacity, Hkv, Dqk], or with a `block_table` [pages,
/// page size, Hkv, Dqk], and `v` likewise. Types, heads and strides are as for `attention`. A length or a page that is
/// out of range is refused on the CPU, and on a GPU makes that sequence's results NaN.
TILEWEFT_API void decode(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                         const DecodeOptions& options = {}, const Launch& launch = {});

TILEWEFT_API std::size_t decode_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                                const Tensor& o, const DecodeOptions& options = {});

/// `decode` over a KV cache that is split between ranks along the sequence, with the earliest keys on rank 0. Each rank
/// passes the same `q` and `sinks` and its own cache, which may hold no keys, and ends with all of `o`.
///
/// `cache_seqlens` may also be [ranks, B], with every rank's lengths. That form is required if a mask can hide any key.
/// The `appended` keys belong to the last rank. `cu_seqlens_q` is not supported on more than one rank.
TILEWEFT_API void decode(World& world, const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                         const Tensor& o, const DecodeOptions& options = {}, const Launch& launch = {});

TILEWEFT_API std::size_t decode_workspace_bytes(const World& world, const ConstTensor& q, const ConstTensor& k,
                                                const ConstTensor& v, const Tensor& o,
                                                const DecodeOptions& options = {});

struct AppendOptions {
  std::optional<ConstTensor> block_table = std::nullopt;
};

/// Copies `new_k` [B, tokens, Hkv, Dqk] and `new_v` into a KV cache, after the keys that `cache_seqlens` counts. On the
/// CPU, it throws if a key does not fit. A GPU skips a sequence that would exceed its capacity, and any key that has no
/// page; `decode` then gives NaN for that sequence.
TILEWEFT_API void append_to_cache(const ConstTensor& new_k, const ConstTensor& new_v, const ConstTensor& cache_seqlens,
                                  const Tensor& k, const Tensor& v, const AppendOptions& options = {},
                                  const Launch& launch = {});

/// The new tokens of each sequence, as a model's projections give them.
struct NewTokens {
  ConstTensor q;  ///< [B, S, Hq, Dqk]
  ConstTensor k;  ///< [B, S, Hkv, Dqk]
  ConstTensor v;  ///< [B, S, Hkv, Dv]
  Rotary rotary;
};

/// `rotate`, `append_to_cache` and `decode` in one call. For one token a sequence, one kernel usually does all three.
///
/// `options` must have `cache_seqlens`, and neither `appended` nor `cu_seqlens_q`. No sequence may read a row of the
/// cache that another appends. Here, the promise `constant_lists` also covers the cache, the angles and the norms.
TILEWEFT_API void append_and_decode(const NewTokens& tokens, const Tensor& k, const Tensor& v, const Tensor& o,
                                    const DecodeOptions& options, const Launch& launch = {});

TILEWEFT_API std::size_t append_and_decode_workspace_bytes(const NewTokens& tokens, const Tensor& k, const Tensor& v,
                                                           const Tensor& o, const DecodeOptions& options);

struct MergeAttentionOptions {
  /// Receives the log-sum-exp over all the keys.
  std::optional<Tensor> lse = std::nullopt;
};

/// Merges the attention results of the same queries over N separate sets of keys into the result over all the keys.
///
/// `outputs` is N tensors shaped as `o`, stacked, and `lses` their log-sum-exps in f32: [N, B, Sq, Hq, Dv] with [N, B,
/// Hq, Sq], or [N, total, Hq, Dv] with [N, Hq, total]. N is at most 4096. A row whose log-sum-exp is -inf is ignored,
/// whatever it holds.
TILEWEFT_API void merge_attention(const ConstTensor& outputs, const ConstTensor& lses, const Tensor& o,
                                  const MergeAttentionOptions& options = {}, const Launch& launch = {});

}  // namespace tileweft
