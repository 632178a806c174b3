#pragma once

#include <nanobind/nanobind.h>

#include "tileweft/launch.hpp"
#include "tileweft/tensor.hpp"

namespace tileweft::python {

/// The streams and the allocator of the caller's framework, for a call on one device.
class Framework {
 public:
  /// `hooks` is a `tileweft._torch.eager.Hooks`, and `beside` any tensor on `device`.
  Framework(nanobind::handle hooks, nanobind::handle beside, Device device)
      : hooks_(hooks), beside_(beside), device_(device) {}

  /// A contiguous tensor. `dtype` is the framework's.
  [[nodiscard]] nanobind::object empty(const Dims& sizes, nanobind::handle dtype) const;

  /// On the current stream. The workspace lives as long as this object.
  Launch launch(std::size_t workspace_bytes);

 private:
  nanobind::handle hooks_;
  nanobind::handle beside_;
  Device device_;
  nanobind::object workspace_;
};

}  // namespace tileweft::python
