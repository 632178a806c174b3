#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "tileweft/tensor.hpp"
#include "tileweft/w4a16.hpp"

// Python tensors as ours, through DLPack. Nothing here knows of PyTorch.

namespace tileweft::python {

/// A view that is good for as long as `object` keeps its memory. `name` is for errors.
Tensor view_of(nanobind::handle object, const char* name);

/// The same for an operand that must have 16 bits.
Tensor operand_view(nanobind::handle object, const char* name);

/// The same for any type that a dense GEMM takes.
Tensor gemm_view(nanobind::handle object, const char* name);

/// The same for int32.
Tensor integer_view(nanobind::handle object, const char* name);

/// A weight that `pack` has left in a tensor.
PackedWeight weight_in(nanobind::handle packed, const std::vector<std::int64_t>& description);

/// Int32, or nothing for None.
std::optional<ConstTensor> optional_integers(nanobind::handle object, const char* name);

/// Floats, or nothing for None.
std::optional<Tensor> optional_view(nanobind::handle object, const char* name);

}  // namespace tileweft::python
