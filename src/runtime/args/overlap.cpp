#include "runtime/args/overlap.hpp"

#include <algorithm>
#include <array>

namespace tileweft::detail {
namespace {

/// A stack's bytes, with strides made positive and sorted upward. An axis of one element has stride 0.
struct Footprint {
  struct Axis {
    std::int64_t stride;
    std::int64_t steps;
  };

  std::int64_t start;
  int element;
  std::array<Axis, 4> axes;

  explicit Footprint(const Stack& stack)
      : start(reinterpret_cast<std::intptr_t>(stack.first.data)),
        element(size_of(stack.first.dtype)),
        axes{{{stack.layer_stride, stack.layers - 1},
              {stack.first.batch_stride, stack.first.batches - 1},
              {stack.first.row_stride, stack.first.rows - 1},
              {stack.first.column_stride, stack.first.columns - 1}}} {
    for (Axis& axis : axes) {
      axis.stride = axis.steps == 0 ? 0 : axis.stride * element;
      start += std::min<std::int64_t>(axis.stride, 0) * axis.steps;
      axis.stride = std::abs(axis.stride);
    }
    std::ranges::sort(axes, {}, &Axis::stride);
  }

  /// The length of the bytes covered, once addresses are taken modulo `period` (0 leaves them whole).
  [[nodiscard]] std::int64_t span(std::int64_t period = 0) const {
    std::int64_t bytes = element;
    for (const Axis& axis : axes) bytes += (period == 0 ? axis.stride : axis.stride % period) * axis.steps;
    return bytes;
  }
};

}  // namespace

bool may_overlap_itself(const Stack& stack) {
  if (stack.empty()) return false;
  const Footprint footprint(stack);
  std::int64_t covered = footprint.element;
  for (const auto& [stride, steps] : footprint.axes) {
    if (steps > 0 && stride < covered) return true;
    covered += stride * steps;
  }
  return false;
}

bool may_overlap(const Stack& first, const Stack& second) {
  if (first.empty() || second.empty()) return false;
  const Footprint x(first);
  const Footprint y(second);
  if (x.start + x.span() <= y.start || y.start + y.span() <= x.start) return false;
  // Two slices of one array interleave, but keep to different parts of each of its rows.
  const auto keeps_apart = [&](const Footprint::Axis& axis) {
    const std::int64_t period = axis.stride;
    if (period == 0) return false;
    const std::int64_t distance = ((y.start - x.start) % period + period) % period;
    return x.span(period) <= distance && distance + y.span(period) <= period;
  };
  return std::ranges::none_of(x.axes, keeps_apart) && std::ranges::none_of(y.axes, keeps_apart);
}

}  // namespace tileweft::detail
