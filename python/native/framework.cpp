#include "python/native/framework.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "python/native/views.hpp"

namespace tileweft::python {
namespace {

/// The fields of `Hooks`, in order.
enum class Hook : std::uint8_t { empty_beside, bytes_beside, current_stream, current_gpu, empty_on_current_gpu };

nb::handle find(nb::handle hooks, Hook hook) { return nb::borrow<nb::tuple>(hooks)[static_cast<int>(hook)]; }

nb::object as_tuple(const Dims& values) {
  nb::object tuple = nb::steal(PyTuple_New(values.size()));
  if (!tuple) throw nb::python_error();
  for (int i = 0; i < values.size(); ++i) PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  return tuple;
}

}  // namespace

nb::object Framework::empty(const Dims& sizes, nb::handle dtype) const {
  const bool has_elements = std::ranges::find(sizes, 0) == sizes.end();
  if (device_.is_cuda() && has_elements && nb::cast<int>(find(hooks_, Hook::current_gpu)()) == device_.index) {
    const Dims strides = Tensor(nullptr, DType::f32, device_, sizes).strides;
    return find(hooks_, Hook::empty_on_current_gpu)(as_tuple(sizes), as_tuple(strides), dtype);
  }
  return find(hooks_, Hook::empty_beside)(beside_, as_tuple(sizes), dtype);
}

Launch Framework::launch(std::size_t workspace_bytes) {
  Launch launch;
  if (device_.is_cuda()) {
    launch.stream = std::bit_cast<Stream>(nb::cast<std::uintptr_t>(find(hooks_, Hook::current_stream)(device_.index)));
  }
  if (workspace_bytes > 0) {
    workspace_ = find(hooks_, Hook::bytes_beside)(beside_, workspace_bytes);
    launch.workspace = {view_of(workspace_, "the workspace").data, workspace_bytes};
  }
  return launch;
}

}  // namespace tileweft::python
