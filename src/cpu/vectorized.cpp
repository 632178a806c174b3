// Include nothing else here: the linker may pick this file's copy of an inline function for the whole library,
// which would then crash on an older CPU instead of refusing it.

#include "cpu/vectorized.hpp"

#include <Eigen/Core>

namespace tileweft::detail::cpu {
namespace {

using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class Narrow>
void widen(const void* from, float* to, int count) {
  const Eigen::Map<const Eigen::ArrayX<Narrow>> narrow(static_cast<const Narrow*>(from), count);
  Eigen::Map<Eigen::ArrayXf>(to, count) = narrow.template cast<float>();
}

}  // namespace

void multiply_add(const float* a, const float* b, float* sums, int rows, int columns, int depth) {
  Eigen::Map<RowMajor>(sums, rows, columns).noalias() +=
      Eigen::Map<const RowMajor>(a, rows, depth) * Eigen::Map<const RowMajor>(b, columns, depth).transpose();
}

void combine_rows(const float* weights, const float* values, float* sums, int rows, int columns, int depth) {
  Eigen::Map<RowMajor>(sums, rows, columns).noalias() +=
      Eigen::Map<const RowMajor>(weights, rows, depth) * Eigen::Map<const RowMajor>(values, depth, columns);
}

float exponentiate(float* values, int count, float base, float factor) {
  Eigen::Map<Eigen::ArrayXf> array(values, count);
  array = (array - base) * factor;
  // Eigen's exp never reaches 0, and what it gives instead is slow to multiply.
  array = (array < -87.0F).select(0.0F, array.exp().eval());
  return array.sum();
}

void widen_f16(const void* from, float* to, int count) { widen<Eigen::half>(from, to, count); }
void widen_bf16(const void* from, float* to, int count) { widen<Eigen::bfloat16>(from, to, count); }

}  // namespace tileweft::detail::cpu
