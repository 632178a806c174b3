#pragma once

#include <cstdint>
#include <optional>
#include <vector>

// Weights in FP8 on the host. A *code* is a byte in the format E4M3, whose largest value is 448.

namespace tileweft {

/// The outputs and the inputs that share a scale. One scale for a whole weight of [N, K] is a block of N by K, and one
/// for each output is a block of 1 by K. A weight's last blocks may be short.
struct Fp8Block {
  std::int64_t outputs = 128;
  std::int64_t inputs = 128;

  friend bool operator==(const Fp8Block&, const Fp8Block&) = default;
};

/// W[n, k] = codes[n, k] * scales[n / block.outputs, k / block.inputs].
struct Fp8Weight {
  std::int64_t n = 0;  ///< The number of outputs.
  std::int64_t k = 0;  ///< The number of inputs.
  Fp8Block block = {};
  std::vector<std::uint8_t> codes = {};  ///< Row by row.
  std::vector<float> scales = {};        ///< Row by row. They are finite.
  /// The scale with which the weight's maker would round its input to FP8, if that scale is static.
  std::optional<float> input_scale = std::nullopt;
};

}  // namespace tileweft
