#pragma once

#include <nanobind/nanobind.h>

// Each family's part of tileweft._core. The functions are described in python/tileweft/_core.pyi.

namespace tileweft::python {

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
