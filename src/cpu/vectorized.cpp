// Include nothing else here: the linker may pick this file's copy of an inline function for the whole library,
// which would then crash on an older CPU instead of refusing it.

#include "cpu/vectorized.hpp"

// Turns off Eigen's path for tiny products, whose order of summation depends on their addresses.
#define EIGEN_GEMM_TO_COEFFBASED_THRESHOLD 0  // NOLINT(modernize-macro-to-enum)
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
  // Over a whole array, Eigen would round the elements before the first aligned one differently.
  using Run = Eigen::Array<float, 16, 1>;
  Run sums = Run::Zero();
  for (int first = 0; first < count; first += Run::SizeAtCompileTime) {
    Eigen::Map<Eigen::ArrayXf> own(values + first, Eigen::numext::mini<int>(Run::SizeAtCompileTime, count - first));
    Run run = Run::Constant(-Eigen::NumTraits<float>::infinity());
    run.head(own.size()) = own;
    run = (run - base) * factor;
    // Eigen's exp never reaches 0, and what it gives instead is slow to multiply.
    run = (run < -87.0F).select(0.0F, run.exp().eval());
    own = run.head(own.size());
    sums += run;
  }
  return sums.sum();
}

void rounding_losses(const float* values, int count, const float* factors, const float* zeros, float penalty,
                     float* losses) {
  using Ways = Eigen::Array<float, 8, 1>;
  const Ways factor(factors);
  const Ways zero(zeros);
  Ways error_squares = Ways::Zero();
  Ways value_squares = Ways::Zero();
  Ways products = Ways::Zero();
  for (int i = 0; i < count; ++i) {
    const Ways value = values[i] * factor;
    const Ways error = value + zero - (value + zero).max(0.0F).min(15.0F).rint();
    error_squares += error.square();
    value_squares += value.square();
    products += error * value;
  }
  Ways::Map(losses) = error_squares + penalty * products.square() / value_squares;
}

void widen_f16(const void* from, float* to, int count) { widen<Eigen::half>(from, to, count); }
void widen_bf16(const void* from, float* to, int count) { widen<Eigen::bfloat16>(from, to, count); }

}  // namespace tileweft::detail::cpu
