#pragma once

#include <nanobind/nanobind.h>

#include "python/native/typing.hpp"

// Each family's part of tileweft._core. Enumerations are given as their values, and a `gpu` of -1 is the CPU.
// Python passes arguments by position. A binding lists them only if one may be None, which nanobind must be told.

namespace tileweft::python {

using nanobind::literals::operator""_a;  // NOLINT(misc-unused-using-decls): the bindings use it.

void bind_attention(nanobind::module_& module);
void bind_collectives(nanobind::module_& module);
void bind_conv(nanobind::module_& module);
void bind_decode(nanobind::module_& module);
void bind_gemm(nanobind::module_& module);
void bind_parallel_gemm(nanobind::module_& module);
void bind_w4a16(nanobind::module_& module);
void bind_weights(nanobind::module_& module);
void bind_world(nanobind::module_& module);

}  // namespace tileweft::python
