#pragma once

#include <cstddef>

#include "runtime/output.hpp"
#include "tileweft/detail/host_device.hpp"

namespace tileweft::detail {

/// The arithmetic of every epilogue, on GPUs and the CPU: values = alpha * values + each addend times its scale.
///
/// `values` are fp32 sums in any layout, which only `read` knows. `read(addend, add)` calls `add(i, element)` with the
/// addend's element for each `values[i]` that will be stored. With an `alpha` of 1 and no addends, every bit is kept.
template <class Values, class Read>
TILEWEFT_ANYWHERE void apply_epilogue(Values& values, float alpha, const Output& output, const Read& read) {
  if (alpha != 1) {
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= alpha;
  }
  TILEWEFT_NO_UNROLL
  for (int term = 0; term < output.addend_count; ++term) {
    const Addend& addend = output.addends[term];
    read(addend, [&, scale = addend.scale](int i, float element) { values[i] += scale * element; });
  }
}

}  // namespace tileweft::detail
