#pragma once

#include <numeric>
#include <optional>

#include "tools/harness/array.hpp"

namespace tileweft::harness {

/// A copy of a host tensor, in its own type.
inline Array copy_on(Device device, const ConstTensor& host, Storage storage = {}) {
  return Array::copy_of(host, device, host.dtype, storage);
}

/// Views an array, if there is one.
inline std::optional<ConstTensor> view_of(const std::optional<Array>& array) {
  return array ? std::optional<ConstTensor>(array->view()) : std::nullopt;
}

/// The product of the sizes, as a double so that it cannot overflow.
inline double element_count(const Dims& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies());
}

}  // namespace tileweft::harness
