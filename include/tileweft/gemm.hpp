#pragma once

#include <cstddef>
#include <optional>

#include "tileweft/activation.hpp"
#include "tileweft/launch.hpp"
#include "tileweft/norm.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft {

struct GemmOptions {
  float alpha = 1.0F;
  float beta = 0.0F;
  /// Shaped like `d`, and may be `d` itself. If `beta` is 0 it is not read, and otherwise it is required.
  std::optional<ConstTensor> c = std::nullopt;
  /// One value for each column of `d`.
  std::optional<ConstTensor> bias = std::nullopt;
  /// A GPU takes f32 operands only if this is set. It rounds them to TF32, which has the precision of f16.
  bool allow_tf32 = false;
  /// Applied last, after `alpha`, `c` and `bias`.
  Activation activation = Activation::none;
  /// Makes `d` activation(gate) * up, with N / 2 columns. `bias` still has N values, and there is no `c`.
  Gating gating = Gating::none;
  /// Is applied to the rows of `a` first, and rounded to their type.
  std::optional<RmsNorm> norm = std::nullopt;
  /// A promise that whatever wrote `b` and the norm's weight ended before the stream's previous kernel began, as
  /// between a model's layers. With few rows, they are then loaded while that kernel ends. If the promise is broken,
  /// the behaviour is undefined.
  bool constant_weight = false;
};

/// d = activation(alpha * a * b^T + beta * c + bias), summed in fp32 and rounded once.
///
/// `a` is [M, K] and `b` is [N, K], of one type: f16, bf16, f32 or i8. `d` is [M, N]; it, `c` and `bias` are f16, bf16
/// or f32. Any strides work. `d` may have a leading batch dimension; an input without one serves every batch.
///
/// Products of i8 are summed exactly, so K is at most 131,071. `d` may then be i32, with no `alpha`, `c`, `bias` or
/// `activation`.
TILEWEFT_API void gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const GemmOptions& options = {},
                       const Launch& launch = {});

/// The workspace that `gemm` needs for these arguments. It is 0 when K is at most 1,024 and the rows of `a` and `b` (in
/// f16 or bf16, their rows or columns) are contiguous and start at multiples of 16 bytes, unless several batches share
/// one `b`. Those may be copied together, to run as one tall product. `gating` and `norm` may need workspace too.
TILEWEFT_API std::size_t gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                              const GemmOptions& options = {});

/// The workspace that `custom_gemm` needs. It is 0 when the rows of `a` and `b` are contiguous and start at multiples
/// of 16 bytes.
TILEWEFT_API std::size_t custom_gemm_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                                     const GemmOptions& options = {});

}  // namespace tileweft
