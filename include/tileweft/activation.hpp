#pragma once

#include <array>
#include <cstdint>

namespace tileweft {

/// A function that a GEMM applies to each element of its result, in fp32, before it rounds that element.
enum class Activation : std::uint8_t {
  none,
  relu,  ///< max(x, 0).
  gelu,  ///< x * (1 + erf(x / sqrt(2))) / 2: the exact form, not the approximation by tanh.
  silu,  ///< x / (1 + exp(-x)).
};

/// By the value of each `Activation`: its name in Python and on the command line.
inline constexpr std::array activation_names{"none", "relu", "gelu", "silu"};

}  // namespace tileweft
