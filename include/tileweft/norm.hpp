#pragma once

#include <optional>

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft {

/// RMSNorm of a row x: x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset), computed in fp32 and rounded once.
struct RmsNorm {
  /// One value for each column, in f16, bf16 or f32. Unset: the row is only normalised.
  std::optional<ConstTensor> weight = std::nullopt;
  float epsilon = 1e-6F;
  /// 1 for models that store the weight's difference from 1, as Gemma does.
  float weight_offset = 0.0F;
};

/// Give both or neither. They have the shape and type of `x`.
struct RmsNormOptions {
  /// Is added to `x` before the norm.
  std::optional<ConstTensor> residual = std::nullopt;
  /// Receives `x + residual`. The norm is that of this rounded sum. It may be `x` or `residual` itself.
  std::optional<Tensor> sum = std::nullopt;
};

/// Applies `norm` to each row of `x`, which is [rows, columns] or [batch, rows, columns], in f16, bf16 or f32 and with
/// any strides. `y` has the same shape and type, and may be `x` itself.
TILEWEFT_API void rms_norm(const ConstTensor& x, const RmsNorm& norm, const Tensor& y,
                           const RmsNormOptions& options = {}, const Launch& launch = {});

}  // namespace tileweft
