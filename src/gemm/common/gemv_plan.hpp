#pragma once

#include "gemm/common/fusions.hpp"
#include "gemm/common/gemv_params.hpp"

namespace tileweft::detail {

/// Whether a GEMV's prologue can apply this norm to `x`.
bool suits_gemv_prologue(const NormSetting& norm, const Matrix& x);

/// For an `x` that has aligned rows, which are filled up with zeros to `depth` columns. It does not yet have a place in
/// shared memory.
GemvInput gemv_input(const Matrix& x, std::int64_t depth, const Fusions& fusions);

/// The shared memory for a block that needs `bytes`: its `SmHalf` if it loads early and fits there, or else all.
int gemv_block_bytes(const GemvInput& input, std::int64_t bytes);

}  // namespace tileweft::detail
