#include "tileweft/norm.hpp"

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

void run_rms_norm(HooksHandle hooks, TensorHandle x, nb::handle norm, TensorHandle y, TensorHandle residual,
                  TensorHandle sum) {
  const Tensor x_view = view_of(x, "rms_norm: x");
  rms_norm(x_view, norm_of(norm, "rms_norm: weight"), view_of(y, "rms_norm: y"),
           {optional_view(residual, "rms_norm: residual"), optional_view(sum, "rms_norm: sum")},
           Framework(hooks, x, x_view.device).launch(0));
}

}  // namespace

void bind_norm(nb::module_& module) {
  module.def("rms_norm", run_rms_norm, "hooks"_a, "x"_a, "norm"_a, "y"_a, "residual"_a.none(), "sum"_a.none());
}

}  // namespace tileweft::python
