#pragma once

#include <functional>

#include "gemm/dense/params.hpp"
#include "runtime/driver/kernel_table.hpp"
#include "tileweft/gemm.hpp"

// The library's half of `custom_gemm`. The other half, with the kernel, is compiled into the user's program.

namespace tileweft::detail::dense {

/// A user's program has only one tile for each tier, with K-major operands, so that it compiles quickly.
constexpr int custom_columns(Tier tier) { return capabilities_of(tier).has_wgmma ? 256 : 128; }

/// A call that has been checked and planned, and lacks only its kernel.
struct CustomCall {
  GemmParams params;
  Tier tier;
  DType type;
  bool transposed;  ///< Whether the kernel's rows are the columns of `d`.
  std::function<void(const Kernel& kernel, const void* params)> launch;
};

/// Calls `start`, unless `d` is empty.
TILEWEFT_API void run_custom_gemm(const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                                  const GemmOptions& options, const Launch& launch,
                                  const std::function<void(const CustomCall&)>& start);

}  // namespace tileweft::detail::dense
