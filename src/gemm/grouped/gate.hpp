#pragma once

#include <limits>

#include "gemm/common/gate_gradients.hpp"
#include "runtime/activation.hpp"

namespace tileweft::detail::grouped {

/// An expert's gated activation, as `ExpertsOptions` defines it, for the kernels and the CPU. It keeps NaN.
struct Gate {
  Gating gating = Gating::none;
  Activate function = {};
  float limit = std::numeric_limits<float>::infinity();
  float scale = 1;
  float inverse_scale = 1;
  float up_offset = 0;

  [[nodiscard]] constexpr bool is_on() const { return gating != Gating::none; }

  /// Where output `index`, of `count`, has its gate (`side` 0) or its up (1) among the factors.
  [[nodiscard]] constexpr std::int64_t place_of(std::int64_t index, int side, std::int64_t count) const {
    return gating == Gating::interleaved ? 2 * index + side : index + side * count;
  }

  /// Whether it is the usual one, which takes less than half the instructions.
  [[nodiscard]] constexpr bool is_swiglu() const {
    return function.kind == Activation::silu && limit == std::numeric_limits<float>::infinity() && scale == 1 &&
           up_offset == 0;
  }

  TILEWEFT_ANYWHERE static float swiglu(float gate, float up) { return Silu()(gate) * up; }

  /// Replaces `gates` with the gated values.
  template <class Values>
  TILEWEFT_ANYWHERE void apply(Values& gates, const Values& ups) const {
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < gates.size(); ++i) gates[i] = clamped_gate(gates[i]);
    function(gates);
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < gates.size(); ++i) gates[i] *= clamped_up(ups[i]);
  }

  /// Replaces `gates` and `ups` with their gradients.
  template <class Values>
  TILEWEFT_ANYWHERE void differentiate(Values& gates, Values& ups, const Values& d_results) const {
    Values d_gates = gates;
    Values d_ups = ups;
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < gates.size(); ++i) {
      d_gates[i] = clamped_gate(gates[i]);
      d_ups[i] = clamped_up(ups[i]);
    }
    differentiate_gating(function.kind, d_gates, d_ups, d_results);
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < gates.size(); ++i) {
      gates[i] = gates[i] > limit ? 0 : d_gates[i] * scale;
      ups[i] = std::abs(ups[i]) > limit ? 0 : d_ups[i] * inverse_scale;
    }
  }

 private:
  [[nodiscard]] TILEWEFT_ANYWHERE float clamped_gate(float gate) const { return (gate > limit ? limit : gate) * scale; }
  [[nodiscard]] TILEWEFT_ANYWHERE float clamped_up(float up) const {
    return ((std::abs(up) > limit ? std::copysign(limit, up) : up) + up_offset) * inverse_scale;
  }
};

}  // namespace tileweft::detail::grouped
