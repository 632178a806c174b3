#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "tileweft/w4a16.hpp"

// GEMMs whose rows fall into consecutive *groups*, each with a weight of its own. The groups' sizes stay on the device.
//
// `ends` is i32 [G]: group g has the rows from ends[g - 1], or from 0, up to ends[g]. A group may be empty. If the ends
// are negative, fall, or pass the last row, the whole result is NaN.

namespace tileweft {

/// A weight for each group, [G, N, K], in 16 bits or in 4. A tensor may have any strides, but is copied in every call
/// unless its rows, or its columns, are contiguous and start at multiples of 16 bytes.
using GroupWeights = std::variant<ConstTensor, PackedWeight>;

struct GroupedGemmOptions {
  /// [G, N], of `a`'s type.
  std::optional<ConstTensor> bias = std::nullopt;
};

/// For the rows of each group g, d = a * b[g]^T + bias[g], summed in fp32 and rounded once. Rows after the last group
/// get zeros.
///
/// `a` is [R, K], f16 or bf16, or on the CPU also f32. A tensor `b` has the same type. `d` is [R, N], of any of the
/// three types. The gradient of `a` is the same call, with the gradient of `d` and `b.transposed()`.
TILEWEFT_API void grouped_gemm(const ConstTensor& a, const GroupWeights& b, const ConstTensor& ends, const Tensor& d,
                               const GroupedGemmOptions& options = {}, const Launch& launch = {});

/// The workspace that `grouped_gemm` needs for these arguments, under any limit of SMs.
TILEWEFT_API std::size_t grouped_gemm_workspace_bytes(const ConstTensor& a, const GroupWeights& b,
                                                      const ConstTensor& ends, const Tensor& d,
                                                      const GroupedGemmOptions& options = {});

/// The weights' gradient: dw[g] = dy^T * x, over the rows of group g. It is zero for an empty group.
///
/// `dy` is [R, N] and `x` is [R, K], with types as in `grouped_gemm`. `dw` is [G, N, K].
TILEWEFT_API void grouped_gemm_wgrad(const ConstTensor& dy, const ConstTensor& x, const ConstTensor& ends,
                                     const Tensor& dw, const Launch& launch = {});

/// The workspace that `grouped_gemm_wgrad` needs for these arguments.
TILEWEFT_API std::size_t grouped_gemm_wgrad_workspace_bytes(const ConstTensor& dy, const ConstTensor& x,
                                                            const ConstTensor& ends, const Tensor& dw);

}  // namespace tileweft
