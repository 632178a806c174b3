#pragma once

#include "python/native/typing.hpp"
#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft::python {

/// The streams and the allocator of the caller's framework, for a call on one device.
class Framework {
 public:
  /// `hooks` is a `tileweft._torch.eager.Hooks`, and `beside` any tensor on `device`.
  Framework(nb::handle hooks, nb::handle beside, Device device) : hooks_(hooks), beside_(beside), device_(device) {}

  /// A contiguous tensor. `dtype` is the framework's.
  [[nodiscard]] nb::object empty(const Dims& sizes, nb::handle dtype) const;

  /// On the current stream. The workspace lives as long as this object.
  Launch launch(std::size_t workspace_bytes);

 private:
  nb::handle hooks_;
  nb::handle beside_;
  Device device_;
  nb::object workspace_;
};

}  // namespace tileweft::python
