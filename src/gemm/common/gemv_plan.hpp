#pragma once

#include "gemm/common/fusions.hpp"
#include "gemm/common/gemv_params.hpp"

namespace tileweft::detail {

/// Whether a GEMV's prologue can apply this norm to `x`.
bool suits_gemv_prologue(const NormSetting& norm, const Matrix& x);

/// For an `x` that has aligned rows, which are filled up with zeros to `depth` columns. It does not yet have a place in
/// shared memory.
GemvInput gemv_input(const Matrix& x, std::int64_t depth, const Fusions& fusions);

/// How a block uses its shared memory.
struct GemvMemory {
  int stages;
  int bytes;  ///< What the launch asks for.
};

/// As many stages of weights as fit beside `other_bytes`, or fewer than `least` if the kernel cannot run.
///
/// A kernel that loads early takes about half of the SM if it can, so that the next one fills its stages during this
/// one's last steps, and memory stays busy between the two.
GemvMemory plan_gemv_memory(const GemvInput& input, std::int64_t other_bytes, int stage_bytes, int least, int most);

}  // namespace tileweft::detail
