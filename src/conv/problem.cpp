#include "conv/problem.hpp"

#include <algorithm>

#include "runtime/text.hpp"

namespace tileweft::detail::conv {
namespace {

/// With this limit, sizes, padding and reach can be added up in 32 bits.
constexpr std::int64_t max_side = 1 << 28;

void require_images(const Arguments& arguments, std::string_view name, const Dims& sizes, std::string_view layout,
                    int first_positive) {
  if (sizes.size() != 4 || *std::min_element(sizes.begin() + first_positive, sizes.end()) <= 0) {
    arguments.reject("{} is {}, but must be {}, with positive sizes", name, shape_text(sizes), layout);
  }
  require_sizes(arguments.operation(), name, sizes);
}

/// `dim` is 1 for the height, and 2 for the width.
ConvAxis axis_of(const Arguments& arguments, const Dims& x, const Dims& dw, const WgradOptions& options, int dim) {
  const std::string_view side = dim == 1 ? "height" : "width";
  const auto checked = [&](std::string_view name, std::int64_t value, int least) {
    if (value < least || value > max_side)
      arguments.reject("the {} along the {} is {}, but must be from {} to {}", name, side, value, least, max_side);
    return static_cast<int>(value);
  };
  const auto of = [&](const HeightWidth& pair) { return dim == 1 ? pair.height : pair.width; };
  const ConvAxis axis{checked("size of x", x[dim], 1),
                      checked("size of the filter", dw[dim], 1),
                      checked("stride", of(options.stride), 1),
                      checked("dilation", of(options.dilation), 1),
                      checked("padding", of(options.padding), 0),
                      checked("padding", of(options.padding_after.value_or(options.padding)), 0)};
  const std::int64_t span = std::int64_t{axis.taps - 1} * axis.dilation + 1;
  const int padded = axis.size + axis.before + axis.after;
  if (span > padded)
    arguments.reject("the filter spans a {} of {}, which is more than the padded input's {}", side, span, padded);
  return axis;
}

}  // namespace

Dims wgrad_dy_sizes(std::string_view operation, const Dims& x, const Dims& dw, const WgradOptions& options) {
  const Arguments arguments(operation, Device::cpu(), "x");  // It only words the errors.
  require_images(arguments, "x", x, "[N, H, W, C]", 1);
  if (options.groups <= 0 || x[3] % options.groups != 0 || (dw.size() == 4 && dw[0] % options.groups != 0)) {
    arguments.reject("groups is {}, but must be positive and divide the channels of x, {}, and the filters of dw, {}",
                     options.groups, shape_text(x), shape_text(dw));
  }
  require_images(arguments, "dw", dw, "[K, R, S, C / groups]", 0);
  if (dw[3] != x[3] / options.groups) {
    arguments.reject("dw is {}, but must end in {}: x's {} channels over {} groups", shape_text(dw),
                     x[3] / options.groups, x[3], options.groups);
  }
  return {x[0], axis_of(arguments, x, dw, options, 1).positions(), axis_of(arguments, x, dw, options, 2).positions(),
          dw[0]};
}

WgradProblem check_wgrad(Arguments& arguments, const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                         const WgradOptions& options) {
  const Dims dy_sizes = wgrad_dy_sizes(arguments.operation(), x.sizes, dw.sizes, options);
  if (dy.sizes != dy_sizes)
    arguments.reject("dy is {}, but must be {} for this x, filter and stride", shape_text(dy.sizes),
                     shape_text(dy_sizes));
  WgradProblem problem{.x = arguments.floats("x", x),
                       .dy = arguments.floats("dy", dy),
                       .dw = arguments.floats("dw", dw, true),
                       .c = std::nullopt,
                       .h = axis_of(arguments, x.sizes, dw.sizes, options, 1),
                       .w = axis_of(arguments, x.sizes, dw.sizes, options, 2),
                       .groups = static_cast<int>(options.groups),
                       .alpha = options.alpha,
                       .beta = options.beta,
                       .slices = options.split_k_slices};
  if (x.dtype == DType::f32) arguments.reject(ErrorKind::wrong_type, "x is f32, but must be f16 or bf16");
  if (dy.dtype != x.dtype)
    arguments.reject(ErrorKind::wrong_type, "dy is {}, but must have x's type, {}", name_of(dy.dtype),
                     name_of(x.dtype));
  if (options.split_k_slices < 0)
    arguments.reject("split_k_slices is {}, but must be positive, or 0 to choose", options.split_k_slices);
  if (dy_sizes[0] * dy_sizes[1] * dy_sizes[2] > max_extent)
    arguments.reject("dy is {}, but must have at most {} pixels", shape_text(dy_sizes), max_extent);
  const double padded_weights = static_cast<double>(dw.sizes[1] * dw.sizes[2]) * static_cast<double>(x.sizes[3] + 64);
  if (padded_weights > max_side || dw.sizes[0] > max_side) {
    arguments.reject("dw is {}, but K, and R * S * (C + 64), must be at most {}", shape_text(dw.sizes), max_side);
  }

  if (options.c) {
    const ConstTensor& c = *options.c;
    if (c.sizes != dw.sizes)
      arguments.reject("c is {}, but must have dw's shape, {}", shape_text(c.sizes), shape_text(dw.sizes));
    const bool is_dw = c.data == dw.data && c.dtype == dw.dtype && c.device == dw.device && c.strides == dw.strides;
    const Stack stack = is_dw ? problem.dw : arguments.floats("c", c);
    if (options.beta != 0) problem.c = stack;
  } else if (options.beta != 0) {
    arguments.reject("beta is {}, but there is no c", options.beta);
  }
  return problem;
}

}  // namespace tileweft::detail::conv
