#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/matrix.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft::detail::quant {

/// The tensors of any public layout, found to agree, and turned so that their rows run over the outputs.
struct WeightLayout {
  QuantFormat format = QuantFormat::gptq_v2;
  bool batched = false;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Matrix codes = {};                           ///< [N, K/8], or [N/8, K] for AWQ.
  Matrix scales = {};                          ///< [N, groups].
  std::optional<Matrix> zeros = std::nullopt;  ///< [N/8, groups] of words, or [N, groups] of floats.
  /// The checked `g_idx`. If it is empty, input k is in group k / `group_length`.
  std::vector<std::int32_t> g_idx = {};
  std::int64_t group_length = 1;

  [[nodiscard]] std::int64_t groups() const { return scales.columns; }
  /// Some outputs and inputs, with the groups that they span. Each range must start at a multiple of 8.
  [[nodiscard]] WeightLayout narrowed(Range outputs, Range inputs) const;
};

/// Checks all but the values of the scales and zeros. It reads no tensor but `g_idx`.
WeightLayout layout_of(std::string_view operation, const QuantizedTensors& tensors);

}  // namespace tileweft::detail::quant
