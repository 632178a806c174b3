#pragma once

#include <cstddef>

#include "tileweft/attention_options.hpp"
#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft {

/// o = softmax(scale * q * k^T) * v, for each sequence and head.
///
/// `q` is [B, Sq, Hq, Dqk], `k` is [B, Sk, Hkv, Dqk], `v` is [B, Sk, Hkv, Dv] and `o` is [B, Sq, Hq, Dv]. With
/// `varlen`, one dimension of tokens stands for B and S. Hkv must divide Hq, and head sizes are at most 256. The inputs
/// are all f16 or all bf16; `o` is f16, bf16 or f32. Any strides work. A row that sees no key is 0.
TILEWEFT_API void attention(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                            const AttentionOptions& options = {}, const Launch& launch = {});

/// The workspace that `attention` needs for these arguments. It holds partial results if the keys are split, which
/// only the `automatic` scheduler does. Otherwise it is 0 when every head of every token of the inputs is contiguous
/// and starts at a multiple of 16 bytes, and no stride is negative.
TILEWEFT_API std::size_t attention_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                                   const Tensor& o, const AttentionOptions& options = {});

}  // namespace tileweft
