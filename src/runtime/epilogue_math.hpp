#pragma once

#include <cstddef>
#include <type_traits>

#include "runtime/activation.hpp"
#include "runtime/output.hpp"

namespace tileweft::detail {

/// The arithmetic of every epilogue, on GPUs and the CPU: values = function(alpha * values + each scale * addend).
///
/// `values` are fp32 sums in any layout, which only `read` knows. `read(addend, add)` calls `add(i, element)` with the
/// addend's element for each `values[i]` that will be stored. An `alpha` of 1 keeps every bit, as i32 sums need.
template <class Values, class Read, class Function = NoActivation>
TILEWEFT_ANYWHERE void apply_epilogue(Values& values, float alpha, const Output& output, const Read& read,
                                      const Function& function = {}, const auto&... places) {
  if (alpha != 1) {
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= alpha;
  }
  if constexpr (std::is_same_v<Function, Activate>) {
    // One jump over all the rest. Each far jump misses the instruction cache, which a short kernel would notice.
    if (output.addend_count == 0 && function.kind == Activation::none) return;
  }
  TILEWEFT_NO_UNROLL
  for (int term = 0; term < output.addend_count; ++term) {
    const Addend& addend = output.addends[term];
    read(addend, [&, scale = addend.scale](int i, float element) { values[i] += scale * element; });
  }
  function(values, places...);
}

/// The arithmetic of every gated epilogue: function(alpha * gate(i)) * alpha * up(i), for each i below `Count`.
template <std::size_t Count>
TILEWEFT_ANYWHERE std::array<float, Count> gated(float alpha, Activate function, const auto& gate, const auto& up) {
  std::array<float, Count> values;
  TILEWEFT_UNROLL
  for (int i = 0; i < int{Count}; ++i) values[i] = alpha * gate(i);
  function(values);
  TILEWEFT_UNROLL
  for (int i = 0; i < int{Count}; ++i) values[i] *= alpha * up(i);
  return values;
}

}  // namespace tileweft::detail
