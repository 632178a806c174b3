#pragma once

#include <nanobind/nanobind.h>

#include "python/native/typing.hpp"

// Each family's part of tileweft._core. Enumerations are given as their values, and a `gpu` of -1 is the CPU.
// Python passes arguments by position. A binding lists them only if one may be None, which nanobind must be told.

namespace tileweft::python {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): the bindings use it.

void bind_attention(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_conv(nb::module_& module);
void bind_decode(nb::module_& module);
void bind_gemm(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_parallel_gemm(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_w4a16(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_world(nb::module_& module);

}  // namespace tileweft::python
