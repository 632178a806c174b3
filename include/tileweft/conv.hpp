#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft {

/// A number for each axis of an image.
struct HeightWidth {
  std::int64_t height = 0;
  std::int64_t width = 0;
};

struct WgradOptions {
  HeightWidth stride = {1, 1};
  /// Zeros before the first row and column.
  HeightWidth padding = {0, 0};
  /// Zeros after the last row and column. The default is the same as `padding`.
  std::optional<HeightWidth> padding_after = std::nullopt;
  HeightWidth dilation = {1, 1};
  std::int64_t groups = 1;
  float alpha = 1.0F;
  float beta = 0.0F;
  /// Shaped like `dw`, and may be `dw` itself. Required unless `beta` is 0, when it is not read.
  std::optional<ConstTensor> c = std::nullopt;
  /// The most slices into which a GPU cuts the sum over pixels, to run them in parallel. With 0, Tileweft chooses.
  std::int64_t split_k_slices = 0;
};

/// The gradient of a two-dimensional convolution's weight, summed in fp32 in a fixed order and rounded once:
///
///     dw[k, r, s, i] = beta * c[k, r, s, i] + alpha * sum over n, p, q of
///         dy[n, p, q, k] * x[n, p * stride + r * dilation - padding, q * ... + s * ..., k's group's channel i]
///
/// `x` is [N, H, W, C] and `dy` is [N, P, Q, K], both f16 or both bf16. `dw` is [K, R, S, C / groups]; it and `c` are
/// f16, bf16 or f32. The output has P x Q pixels, and each of the K filters has R x S taps. Any strides work, and N may
/// be 0.
TILEWEFT_API void conv2d_wgrad(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                               const WgradOptions& options = {}, const Launch& launch = {});

/// The workspace that `conv2d_wgrad` needs for these arguments, under any limit of SMs.
TILEWEFT_API std::size_t conv2d_wgrad_workspace_bytes(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                                      const WgradOptions& options = {});

}  // namespace tileweft
