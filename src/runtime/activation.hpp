#pragma once

#include <cmath>
#include <cstddef>
#include <numbers>

#include "tileweft/activation.hpp"
#include "tileweft/detail/ptx/math.hpp"

// The activations, for the kernels and the CPU. Each errs by less than 2^-21 |x|, and keeps NaN.

namespace tileweft::detail {

struct Relu {
  TILEWEFT_ANYWHERE float operator()(float x) const { return x < 0 ? 0 : x; }
};

struct Gelu {
  /// The normal distribution's tail beyond |x| is 2 to the power of a polynomial, to within 2e-8. That takes half the
  /// instructions of `erff`. The polynomial is a minimax fit, and falls steadily to minus infinity.
  TILEWEFT_ANYWHERE float operator()(float x) const {
    const float t = std::abs(x);
    const float high = ((-2.33492662e-6F * t + 3.37375634e-5F) * t - 1.61292707e-4F) * t - 1.91706082e-4F;
    const float tail =
        ptx::exp2(((((high * t + 7.1268682e-3F) * t - 5.2533615e-2F) * t - 0.459198281F) * t - 1.15110604F) * t - 1);
    return x * (x < 0 ? tail : 1 - tail);
  }
};

struct Silu {
  TILEWEFT_ANYWHERE float operator()(float x) const {
    return x * ptx::reciprocal(1 + ptx::exp2(x * -std::numbers::log2e_v<float>));
  }
};

struct GeluTanh {
  /// (1 + tanh(u)) / 2 is the sigmoid of 2u, which is more exact than the instruction for tanh.
  TILEWEFT_ANYWHERE float operator()(float x) const {
    constexpr double factor = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi * std::numbers::log2e;
    constexpr auto linear = static_cast<float>(factor);
    constexpr auto cubic = static_cast<float>(0.044715 * factor);
    return x * ptx::reciprocal(1 + ptx::exp2(x * (-linear - cubic * x * x)));
  }
};

/// The last step of an epilogue, which applies the activation that a call has chosen. The branch is outside the loop.
struct Activate {
  Activation kind = Activation::none;

  TILEWEFT_ANYWHERE void operator()(auto& values, const auto&... /*places*/) const {
    const auto apply = [&](auto function) {
      TILEWEFT_UNROLL
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = function(values[i]);
    };
    switch (kind) {
      case Activation::none:
        return;
      case Activation::relu:
        return apply(Relu());
      case Activation::gelu:
        return apply(Gelu());
      case Activation::silu:
        return apply(Silu());
      case Activation::gelu_tanh:
        return apply(GeluTanh());
    }
  }
};

/// Stands in for `Activate` in a kernel that never has an activation, and so need not hold their code.
struct NoActivation {
  TILEWEFT_ANYWHERE void operator()(auto& /*values*/, const auto&... /*places*/) const {}
};

}  // namespace tileweft::detail
