#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tileweft/gemm.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft {

namespace detail::quant {
struct PackedData;
}

/// A 4-bit weight on a device, in one packed layout that serves any number of tokens and both activation types. The
/// weight is immutable, and copies share its memory. The layout is private and differs between releases: to store a
/// weight, `unpack` it.
class TILEWEFT_API PackedWeight {
 public:
  /// Returns device memory, aligned to 16 bytes, that no work on any stream is still using. The memory must outlive the
  /// weight and the calls that use the weight.
  using Allocator = std::function<void*(std::size_t bytes)>;

  /// Packs `weight`, and waits until it is on the device. Scales in f32 are rounded to f16, or to bf16 if that loses
  /// less.
  PackedWeight(const QuantizedWeight& weight, Device device, const Allocator& allocate = nullptr);

  /// For frameworks whose operators take only tensors and integers: views a weight that is already packed in `memory`,
  /// given the `description` that it had in this process. A GEMM sees whatever its stream wrote to `memory` earlier.
  static PackedWeight view(std::span<const std::byte> memory, Device device, std::span<const std::int64_t> description);
  /// The integers that `view` needs to interpret this weight's memory.
  [[nodiscard]] std::vector<std::int64_t> description() const;

  /// The weight's shape: [N, K], or [L, N, K] for a batch.
  [[nodiscard]] Dims sizes() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::size_t bytes() const;

  /// Copies the weight back to the host.
  [[nodiscard]] QuantizedWeight unpack() const;

  [[nodiscard]] const detail::quant::PackedData& data() const { return *data_; }

 private:
  PackedWeight() = default;

  std::shared_ptr<const detail::quant::PackedData> data_;
};

/// y = activation(alpha * x * W^T + beta * c + bias). Each scale, and then each dequantised weight, is rounded to the
/// type of `x`. The products are accumulated in fp32 and rounded once. With `norm` or `constant_weight`, a few tokens
/// may be multiplied by the unrounded weights.
///
/// `x` is [..., M, K], f16 or bf16, and `y` is [..., M, N]. `y`, `c` and `bias` are f16, bf16 or f32. Any strides work,
/// so long as the dimensions before M can be viewed as one. With a batch of L weights, `y` is [L, M, N], and an `x` of
/// [M, K] is multiplied by each weight.
TILEWEFT_API void w4a16_gemm(const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                             const GemmOptions& options = {}, const Launch& launch = {});

/// The workspace that `w4a16_gemm` needs for these arguments, under any limit of SMs.
TILEWEFT_API std::size_t w4a16_gemm_workspace_bytes(const ConstTensor& x, const PackedWeight& weight, const Tensor& y,
                                                    const GemmOptions& options = {});

/// The first output and the first input of the part of a weight that `w4a16_expand` writes.
struct ExpandOptions {
  std::int64_t first_output = 0;
  std::int64_t first_input = 0;
};

/// Writes the dequantised weights that `w4a16_gemm` multiplies by, for an `x` of `w`'s type, f16 or bf16.
///
/// `w` is [N, K], or [L, N, K] for a batch. With fewer rows or columns, it receives a part of the weight. Any strides
/// work. A GPU writes `w` at the speed of its memory if `w`'s columns are contiguous and start at multiples of 16
/// bytes, and `first_output` is a multiple of 8. The call needs no workspace.
TILEWEFT_API void w4a16_expand(const PackedWeight& weight, const Tensor& w, const ExpandOptions& options = {},
                               const Launch& launch = {});

}  // namespace tileweft
