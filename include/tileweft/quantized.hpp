#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tileweft/tensor.hpp"

// Weights of 4 bits on the host: W[n, k] = scale[n, g] * (q[n, k] - zero[n, g]), where g is the group of input k.

namespace tileweft {

namespace detail::quant {
struct WeightData;
}

/// The public layouts. Codes, and integer zeros, are i32 words of eight.
///
///                          qweight      scales           zeros
///     gptq, gptq_v2        [K/8, N]     [groups, N]      [groups, N/8]     gptq stores each zero less one
///     awq                  [K, N/8]     [groups, N]      [groups, N/8]
///     compressed_tensors   [N, K/8]     [N, groups]      [N/8, groups]
///     float_zero           [N, K/8]     [N, groups, 2]   none              each pair is a zero and a scale
enum class QuantFormat : std::uint8_t { gptq, gptq_v2, awq, compressed_tensors, float_zero };

/// How to read GPTQ's zeros. `borrow`, `wrap` and `add_one` are for version 1, whose writers disagree on what 0 less
/// one is. They apply to `gptq_v2` only if its tensors look like version 1.
enum class GptqZeros : std::uint8_t {
  automatic,  ///< As the tensors show, or else as the format says. Throws if that leaves doubt.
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
  /// Unset: every zero is 8.
  std::optional<ConstTensor> zeros = std::nullopt;
  /// [K], the group of each input. Unset: input k is in group k / `group_size`.
  std::optional<ConstTensor> g_idx = std::nullopt;
  /// -1 for the whole row. It may be unset if there is a `g_idx`, or if the shapes leave only one plausible size.
  std::optional<std::int64_t> group_size = std::nullopt;
  /// K, if it ends inside a word and there is no `g_idx`.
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

  /// [N, K] or [L, N, K].
  [[nodiscard]] Dims sizes() const;
  [[nodiscard]] std::int64_t groups() const;
  [[nodiscard]] DType scale_dtype() const;
  /// What was rounded when its tensors were read. A program should show these to its user.
  [[nodiscard]] const std::vector<std::string>& warnings() const;

  /// The part for a column-parallel layer: these outputs.
  [[nodiscard]] QuantizedWeight shard_columns(Range outputs) const;
  /// The part for a row-parallel layer: these inputs, wherever groups start.
  [[nodiscard]] QuantizedWeight shard_rows(Range inputs) const;
  /// Whether `join_columns` takes the two: they differ only in their outputs, and put each input in the same group.
  [[nodiscard]] bool can_join(const QuantizedWeight& other) const;

  /// Contiguous tensors from which this weight is made again exactly, always with a `g_idx`. They are `gptq_v2`, or
  /// `float_zero` if a zero is not a whole number from 0 to 15. Codes, zeros and scales that would look like GPTQ
  /// version 1 are mirrored, which changes no value.
  [[nodiscard]] QuantizedTensors tensors() const;

  [[nodiscard]] const detail::quant::WeightData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::quant::WeightData> data_;
};

/// One weight with the outputs of each in turn, so that layers with the same input run as one.
TILEWEFT_API QuantizedWeight join_columns(std::span<const QuantizedWeight> weights);

struct QuantizeOptions {
  /// -1 for the whole row.
  std::int64_t group_size = 128;
  /// Whether every zero is 8. Otherwise each group has its own.
  bool symmetric = true;
  /// f16 or bf16. Unset: bf16 for a weight of bf16, else f16.
  std::optional<DType> scale_dtype = std::nullopt;
};

/// Rounds a host tensor, [N, K] or [L, N, K], to the nearest 4-bit weight.
TILEWEFT_API QuantizedWeight quantize(const ConstTensor& weight, const QuantizeOptions& options = {});

/// Writes the weight, rounded once, to a host tensor of its sizes.
TILEWEFT_API void dequantize(const QuantizedWeight& weight, const Tensor& out);

}  // namespace tileweft
