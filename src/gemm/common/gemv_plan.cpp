#include "gemm/common/gemv_plan.hpp"

namespace tileweft::detail {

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
          .norm = fusions.norm.value_or(NormSetting{})};
}

int gemv_block_bytes(const GemvInput& input, std::int64_t bytes) {
  const int half = SmHalf::of(input.has_norm).shared_bytes;
  return input.is_early && bytes <= half ? half : gemv_shared_bytes;
}

}  // namespace tileweft::detail
