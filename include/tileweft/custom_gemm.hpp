#pragma once

#include <type_traits>

#include "gemm/dense/kernel/custom.hpp"

// A GEMM with an epilogue of your own. This header is for CUDA files, in which it compiles the GEMM's kernel around
// your function. Link the CMake target `tileweft::kernels`.

namespace tileweft {

/// A function object that a GEMM calls on the GPU as `function(value, batch, row, column)`. It is copied into the
/// kernel's parameters, and may hold pointers to the GPU's memory.
template <class Function>
concept ElementFunction = std::is_trivially_copyable_v<Function> && sizeof(Function) <= 2048;

/// As `gemm`, but stores `function(value, batch, row, column)` in place of each element's fp32 `value`. The function is
/// called once for each element of `d`, in no fixed order, after everything that `options` asks for.
///
/// `a` and `b` are f16 or bf16, on a GPU. See `custom_gemm_workspace_bytes` for the workspace.
template <ElementFunction Function>
void custom_gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const Function& function,
                 const GemmOptions& options = {}, const Launch& launch = {}) {
  detail::dense::run_custom_gemm(a, b, d, options, launch, [&](const detail::dense::CustomCall& call) {
    detail::dense::launch_with(call, function);
  });
}

}  // namespace tileweft
