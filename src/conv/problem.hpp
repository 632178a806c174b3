#pragma once

#include <optional>

#include "conv/geometry.hpp"
#include "runtime/args/arguments.hpp"
#include "tileweft/conv.hpp"

namespace tileweft::detail::conv {

/// Each `Stack` has the four dimensions of its tensor, in order.
struct WgradProblem {
  Stack x;
  Stack dy;
  Stack dw;
  std::optional<Stack> c;  ///< Unset if `beta` is 0.
  ConvAxis h{};
  ConvAxis w{};
  int groups = 1;
  float alpha = 1;
  float beta = 0;
  std::int64_t slices = 0;

  /// The pixels of dy, which are the GEMM's K.
  [[nodiscard]] int pixels() const { return static_cast<int>(dy.layers * h.positions() * w.positions()); }
  [[nodiscard]] int group_filters() const { return static_cast<int>(dw.layers / groups); }
  [[nodiscard]] int group_channels() const { return static_cast<int>(dw.first.columns); }
  /// The weights of one filter.
  [[nodiscard]] int filter_size() const { return h.taps * w.taps * group_channels(); }
};

/// The sizes of dy, for those of x and dw. Throws unless those make a convolution.
Dims wgrad_dy_sizes(std::string_view operation, const Dims& x, const Dims& dw, const WgradOptions& options);

WgradProblem check_wgrad(Arguments& arguments, const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                         const WgradOptions& options);

}  // namespace tileweft::detail::conv
