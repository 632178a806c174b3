#include "tileweft/conv.hpp"

#include <nanobind/stl/array.h>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/options.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

template <Literal Name>
HeightWidth read_pair(OptionReader& given) {
  std::array<std::int64_t, 2> pair{};
  given.read<Name>(pair);
  return {pair[0], pair[1]};
}

void wgrad(HooksHandle hooks, TensorHandle x, TensorHandle dy, TensorHandle dw, OptionsHandle values) {
  const Tensor x_view = operand_view(x, "conv2d_weight: input");
  const Tensor dy_view = operand_view(dy, "conv2d_weight: grad_output");
  const Tensor dw_view = view_of(dw, "conv2d_weight: the result");
  OptionReader given("conv2d_weight", values);
  WgradOptions options{.stride = read_pair<"stride">(given),
                       .padding = read_pair<"padding">(given),
                       .dilation = read_pair<"dilation">(given),
                       .c = dw_view};
  given.read<"groups">(options.groups);
  given.read<"alpha">(options.alpha);
  given.read<"beta">(options.beta);
  given.read<"slices">(options.split_k_slices);
  given.finish();
  Framework framework(hooks, x, x_view.device);
  const Launch launch = framework.launch(conv2d_wgrad_workspace_bytes(x_view, dy_view, dw_view, options));
  const nb::gil_scoped_release released;
  conv2d_wgrad(x_view, dy_view, dw_view, options, launch);
}

}  // namespace

void bind_conv(nb::module_& module) { module.def("wgrad", wgrad, "`conv2d_wgrad`, with `dw` as `c`."); }

}  // namespace tileweft::python
