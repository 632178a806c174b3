#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tileweft/detail/export.hpp"
#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft {

/// An option that is one number for all rows, or a tensor [B] on the device: f32 for a `float`, and otherwise i32.
template <class Number>
struct PerRow {
  Number number{};
  std::optional<ConstTensor> tensor;

  PerRow(Number number) : number(number) {}
  PerRow(const ConstTensor& tensor) : tensor(tensor) {}
  PerRow(const Tensor& tensor) : tensor(tensor) {}
};

/// The first three apply in this order. A number outside its range is refused. In a tensor, a temperature that is
/// negative or NaN counts as 0, a negative `top_k` or `top_p` as 0, and a `top_p` that is above 1 or NaN as 1.
struct SampleOptions {
  /// Divides the logits. 0 takes the largest logit, and of several the first.
  PerRow<float> temperature = 1;
  /// Keeps this many of the largest logits, and all that tie with the least of them. 0 keeps all.
  PerRow<std::int64_t> top_k = 0;
  /// Keeps the fewest tokens, but at least one, whose probabilities add up to this. Ties keep the higher index.
  PerRow<float> top_p = 1;
  /// A number gives each row a random stream of its own. In a tensor, equal seeds give equal streams.
  PerRow<std::int64_t> seed = 0;
  /// The place in that stream, such as the number of tokens so far.
  PerRow<std::int64_t> position = 0;
};

/// Draws a token from the softmax of each row of `logits`, [B, V], which is f16, bf16 or f32.
///
/// `tokens` is i32 [B]. It may also be [B, 2] and then gets zeros in its second column, so it can view 64-bit integers.
///
/// A token is always from 0 to V - 1. Logits of -inf or NaN are never drawn, unless the row has no others, which gives
/// token 0. A logit of +inf counts as the largest finite f32.
TILEWEFT_API void sample(const ConstTensor& logits, const Tensor& tokens, const SampleOptions& options = {},
                         const Launch& launch = {});

/// The workspace that `sample` needs.
TILEWEFT_API std::size_t sample_workspace_bytes(const ConstTensor& logits);

}  // namespace tileweft
