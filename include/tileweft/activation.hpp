#pragma once

#include <array>
#include <cstdint>

namespace tileweft {

/// A function that a GEMM applies to each element of its result, in fp32, before it rounds that element.
enum class Activation : std::uint8_t {
  none,
  relu,       ///< max(x, 0).
  gelu,       ///< x * (1 + erf(x / sqrt(2))) / 2.
  silu,       ///< x / (1 + exp(-x)).
  gelu_tanh,  ///< x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2.
};

/// By the value of each `Activation`: its name in Python and on the command line.
inline constexpr std::array activation_names{"none", "relu", "gelu", "silu", "gelu_tanh"};

/// For a gated activation such as SwiGLU, `activation(gate) * up`: where a GEMM's N outputs have the two factors.
enum class Gating : std::uint8_t {
  none,
  halves,       ///< The first N / 2 outputs are the gates, and the rest are up.
  interleaved,  ///< Each even output is a gate, and the next one is its up.
};

inline constexpr std::array gating_names{"none", "halves", "interleaved"};

}  // namespace tileweft
