#include "gemm/common/gemv_plan.hpp"

#include <algorithm>
#include <cstdlib>

namespace tileweft::detail {

int knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

bool suits_gemv_prologue(const NormSetting& norm, const Matrix& x) {
  return norm.weight.data == nullptr || (norm.is_aligned && norm.weight.dtype == x.dtype);
}

GemvInput gemv_input(const Matrix& x, std::int64_t depth, const Fusions& fusions) {
  return {.data = x.data,
          .row_bytes = 2 * x.row_stride,
          .bytes = static_cast<int>(2 * x.columns),
          .tokens = static_cast<int>(x.rows),
          .pitch = static_cast<int>(2 * depth + 16),
          .is_early = fusions.constant_weight,
          .has_norm = fusions.norm.has_value(),
          .norm = fusions.norm.value_or(NormSetting{}),
          .lead = knob("K_LEAD", 0)};
}

GemvMemory plan_gemv_memory(const GemvInput& input, std::int64_t other_bytes, int stage_bytes, int least, int most) {
  const auto stages_in = [&](int bytes) {
    return static_cast<int>(std::min<std::int64_t>((bytes - other_bytes - input.shared_bytes()) / stage_bytes, most));
  };
  // In a decoder layer, kernels with and without a norm alternate. The former take over half, so that their blocks
  // cannot double up on the SMs that fall free first. That in turn leaves one place on each SM for the latter.
  const int half = (input.has_norm ? knob("K_A", 124) : knob("K_B", 102)) << 10;
  const int bytes = input.is_early && stages_in(half) > least ? half : gemv_shared_bytes;
  return {stages_in(bytes), bytes};
}

}  // namespace tileweft::detail
