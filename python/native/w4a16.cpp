#include "tileweft/w4a16.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/options.hpp"
#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

using Description = std::vector<std::int64_t>;

std::pair<TensorObject, Description> pack(const QuantizedWeight& weight, int gpu,
                                          Annotated<"collections.abc.Callable[[int], Tensor]"> allocate) {
  TensorObject words;
  const auto allocator = [&](std::size_t bytes) {
    const nb::gil_scoped_acquire acquired;
    words = allocate(bytes / sizeof(std::int32_t));
    return integer_view(words, "the packed weight").data;
  };
  const Description description = [&] {
    const nb::gil_scoped_release released;
    return PackedWeight(weight, gpu < 0 ? Device::cpu() : Device::cuda(gpu), allocator).description();
  }();
  return {words, description};
}

TensorObject multiply(HooksHandle hooks, TensorHandle x, TensorHandle packed, const Description& description,
                      OptionsHandle values, TypeHandle dtype, TensorHandle out) {
  const Tensor x_view = operand_view(x, "w4a16_gemm: x");
  const PackedWeight weight = weight_in(packed, description);
  OptionReader given("w4a16_gemm", values);
  GemmOptions options;
  read_epilogue(given, options);
  given.finish();
  Framework framework(hooks, x, x_view.device);
  TensorObject y = nb::borrow(out);
  if (y.is_none()) {
    const Dims weight_sizes = weight.sizes();
    Dims sizes = weight_sizes.size() == 3 ? Dims{weight_sizes[0], x_view.sizes[-2], 0} : x_view.sizes;
    sizes[-1] = weight_sizes[-2] / (options.gating == Gating::none ? 1 : 2);
    y = framework.empty(sizes, dtype);
  }
  const Tensor y_view = view_of(y, "w4a16_gemm: y");
  const Launch launch = framework.launch(w4a16_gemm_workspace_bytes(x_view, weight, y_view, options));
  {
    const nb::gil_scoped_release released;
    w4a16_gemm(x_view, weight, y_view, options, launch);
  }
  return y;
}

void expand(HooksHandle hooks, TensorHandle packed, const Description& description, std::int64_t first_input,
            TensorHandle w) {
  const PackedWeight weight = weight_in(packed, description);
  const Tensor w_view = operand_view(w, "w4a16_expand: w");
  const Launch launch = Framework(hooks, w, w_view.device).launch(0);
  const nb::gil_scoped_release released;
  w4a16_expand(weight, w_view, {.first_input = first_input}, launch);
}

}  // namespace

void bind_w4a16(nb::module_& module) {
  module.def("pack", pack,
             "Packs into `allocate(count)`, which gives int32 on that GPU. Returns it, and its description.");
  module.def("unpack", [](TensorHandle packed, const Description& description) {
    const PackedWeight weight = weight_in(packed, description);
    const nb::gil_scoped_release released;
    return weight.unpack();
  });
  module.def("w4a16", multiply, "hooks"_a, "x"_a, "packed"_a, "description"_a, "options"_a, "dtype"_a, "out"_a.none(),
             "`w4a16_gemm`, into `out` or else a new tensor of `dtype`.");
  module.def("w4a16_expand", expand, "`w4a16_expand`, from this input on.");
}

}  // namespace tileweft::python
