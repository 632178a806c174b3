#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tileweft/tensor.hpp"

// Weights of 4 bits on the host: W[n, k] = scale[n, g] * (q[n, k] - zero[n, g]), where g is the group of input k.
// Each q, called a code, is 0 to 15. In the format `e2m1`, W[n, k] is the scale times q read as a float of 4 bits.

namespace tileweft {

namespace detail::quant {
struct WeightData;
}

/// The layouts in which 4-bit weights are exchanged. Codes, and integer zeros, are packed eight to an i32 word.
///
///                          qweight      scales           zeros
///     gptq, gptq_v2        [K/8, N]     [groups, N]      [groups, N/8]     gptq stores each zero minus one
///     awq                  [K, N/8]     [groups, N]      [groups, N/8]
///     compressed_tensors   [N, K/8]     [N, groups]      [N/8, groups]
///     float_zero           [N, K/8]     [N, groups, 2]   none              each pair is a zero and a scale
///     e2m1                 [N, K/8]     [N, groups]      none              MXFP4, with its scales as floats
///
/// Only `grouped_gemm`, `experts` and `w4a16_expand` take a weight in `e2m1`.
enum class QuantFormat : std::uint8_t { gptq, gptq_v2, awq, compressed_tensors, float_zero, e2m1 };

/// How to read GPTQ's zeros. `borrow`, `wrap` and `add_one` are for version 1, which stores each zero minus one, and
/// whose writers disagree on how to store a zero of 0. They apply to `gptq_v2` only if its tensors look like version 1.
enum class GptqZeros : std::uint8_t {
  automatic,  ///< Infer the reading from the tensors, or else from the format. Throws if that leaves doubt.
  borrow,     ///< Add 0x11111111 to each word: right for GPTQModel and auto-round.
  wrap,       ///< Add one to each zero, modulo 16.
  add_one,    ///< Add one to each zero, so that 15 is 16.
  as_stored,  ///< Add nothing: the tensors are version 2, whatever they look like.
};

/// A weight in a public layout: host tensors with any strides. For a batch of weights, `qweight` has a leading
/// dimension, and so have `scales` and `zeros` unless the batch shares them.
struct QuantizedTensors {
  QuantFormat format = QuantFormat::gptq_v2;
  ConstTensor qweight = {};
  ConstTensor scales = {};
  /// The zero points. If they are unset, every zero is 8, except in `float_zero`, whose `scales` hold the zeros.
  std::optional<ConstTensor> zeros = std::nullopt;
  /// [K], the group of each input. Unset: input k is in group k / `group_size`.
  std::optional<ConstTensor> g_idx = std::nullopt;
  /// How many inputs share a scale, or -1 if a whole row does. It may be unset if there is a `g_idx`, or if the shapes
  /// leave only one plausible size.
  std::optional<std::int64_t> group_size = std::nullopt;
  /// The number of inputs, K. It is needed if there is no `g_idx` and the codes of a row end inside a word.
  std::optional<std::int64_t> k = std::nullopt;
  GptqZeros gptq_zeros = GptqZeros::automatic;
  /// Keeps the tensors' memory alive when the library made them.
  std::shared_ptr<const void> owner = nullptr;
};

/// A checked weight of N outputs and K inputs, or a batch of them. It never changes, and copies share its memory.
class TILEWEFT_API QuantizedWeight {
 public:
  /// Copies the tensors.
  explicit QuantizedWeight(const QuantizedTensors& tensors);
  explicit QuantizedWeight(std::shared_ptr<const detail::quant::WeightData> data) : data_(std::move(data)) {}

  /// The weight's shape: [N, K], or [L, N, K] for a batch.
  [[nodiscard]] Dims sizes() const;
  [[nodiscard]] std::int64_t groups() const;
  [[nodiscard]] DType scale_dtype() const;
  /// Messages about values that were rounded when the tensors were read. A program should show them to its user.
  [[nodiscard]] const std::vector<std::string>& warnings() const;

  /// The weight of a range of outputs, for a column-parallel layer.
  [[nodiscard]] QuantizedWeight shard_columns(Range outputs) const;
  /// The weight of a range of inputs, for a row-parallel layer. The range may start or end inside a group.
  [[nodiscard]] QuantizedWeight shard_rows(Range inputs) const;
  /// Whether `join_columns` accepts this weight with `other`. The two must differ only in their outputs, and put each
  /// input in the same group.
  [[nodiscard]] bool can_join(const QuantizedWeight& other) const;

  /// Exports the weight exactly, as contiguous tensors that always include a `g_idx`. Their format is `gptq_v2`, or
  /// `float_zero` if a zero is not a whole number from 0 to 15. A weight that would look like GPTQ version 1 is written
  /// in the equal form -scale * ((15 - q) - (15 - zero)). A weight in `e2m1` stays in that format.
  [[nodiscard]] QuantizedTensors tensors() const;

  [[nodiscard]] const detail::quant::WeightData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::quant::WeightData> data_;
};

/// Concatenates weights along their outputs, so that layers with the same input run as one GEMM.
TILEWEFT_API QuantizedWeight join_columns(std::span<const QuantizedWeight> weights);

/// Makes a batch, [L, N, K], from L weights of [N, K], such as a layer's experts. `can_join` must hold for them.
TILEWEFT_API QuantizedWeight stack_weights(std::span<const QuantizedWeight> weights);

/// Takes the outputs of two weights of one shape in turn, which is the order of `Gating::interleaved`.
TILEWEFT_API QuantizedWeight interleave_columns(const QuantizedWeight& first, const QuantizedWeight& second);
/// The two weights that `interleave_columns` made this one from.
TILEWEFT_API std::array<QuantizedWeight, 2> deinterleave_columns(const QuantizedWeight& weight);

struct QuantizeOptions {
  /// How many inputs share a scale, or -1 if a whole row does.
  std::int64_t group_size = 128;
  /// Whether every zero is 8. Otherwise each group has its own.
  bool symmetric = true;
  /// The type of the scales, f16 or bf16. The default is bf16 for a weight of bf16, and otherwise f16.
  std::optional<DType> scale_dtype = std::nullopt;
};

/// Rounds a host tensor, [N, K] or [L, N, K], to 4 bits. Each group's range is chosen by its error, and may clip the
/// group's extremes by up to two steps.
TILEWEFT_API QuantizedWeight quantize(const ConstTensor& weight, const QuantizeOptions& options = {});

/// Writes the weight's values to `out`, a host tensor of the same shape, rounding each value once.
TILEWEFT_API void dequantize(const QuantizedWeight& weight, const Tensor& out);

}  // namespace tileweft
