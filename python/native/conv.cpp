#include "tileweft/conv.hpp"

#include <nanobind/stl/array.h>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

namespace nb = nanobind;
using Pair = std::array<std::int64_t, 2>;

void wgrad(nb::handle hooks, nb::handle x, nb::handle dy, nb::handle dw, Pair stride, Pair padding, Pair dilation,
           std::int64_t groups, float alpha, float beta, std::int64_t slices) {
  const Tensor x_view = operand_view(x, "conv2d_weight: input");
  const Tensor dy_view = operand_view(dy, "conv2d_weight: grad_output");
  const Tensor dw_view = view_of(dw, "conv2d_weight: the result");
  const WgradOptions options{{stride[0], stride[1]},
                             {padding[0], padding[1]},
                             std::nullopt,
                             {dilation[0], dilation[1]},
                             groups,
                             alpha,
                             beta,
                             dw_view,
                             slices};
  Framework framework(hooks, x, x_view.device);
  const Launch launch = framework.launch(conv2d_wgrad_workspace_bytes(x_view, dy_view, dw_view, options));
  const nb::gil_scoped_release released;
  conv2d_wgrad(x_view, dy_view, dw_view, options, launch);
}

}  // namespace

void bind_conv(nb::module_& module) { module.def("wgrad", wgrad); }

}  // namespace tileweft::python
