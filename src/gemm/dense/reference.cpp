#include "gemm/dense/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "runtime/numbers.hpp"

namespace tileweft::detail::dense {
namespace {

/// The most that rounding a value of this size to `dtype` can change it.
double rounding_error(double magnitude, DType dtype) {
  if (dtype == DType::f16) return std::max(magnitude * 0x1p-11, 0x1p-25);
  return std::max(magnitude * (dtype == DType::bf16 ? 0x1p-8 : 0x1p-24), 0x1p-126);
}

}  // namespace

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  }
  return x;
}

std::vector<float> reference_row(const Matrix& operand, std::int64_t batch, std::int64_t row, bool as_tf32) {
  std::vector<float> values(operand.columns);
  for (std::int64_t k = 0; k < operand.columns; ++k) values[k] = load_element(operand.at(batch, row, k), operand.dtype);
  if (as_tf32) std::ranges::transform(values, values.begin(), to_tf32);
  return values;
}

Expected reference_output(const GemmProblem& problem, const KSplit& split, std::int64_t batch, std::int64_t row,
                          std::int64_t column, std::span<const float> a_row, std::span<const float> b_row) {
  double value = 0;
  double tolerance = 0;
  double magnitudes = 0;
  for (const Range shard : split.shards) {
    double sum = 0;
    double magnitude = 0;
    for (std::int64_t k = shard.begin; k < shard.end; ++k) {
      const double product = double{a_row[k]} * b_row[k];
      sum += product;
      magnitude += std::abs(product);
    }
    // Rounding errors of either sign grow as the square root of their number. Tensor cores also cut every sum
    // towards zero, which shrinks it by up to K/8 * 2^-24 of itself: the second term covers that to K = 250,000.
    const double drift = problem.a.dtype == DType::i8
                             ? rounding_error(std::abs(sum), DType::f32)
                             : std::sqrt(shard.size()) * 0x1p-24 * (2 * magnitude + 64 * std::abs(sum));
    const double partial = problem.alpha * sum;
    const double error = std::abs(problem.alpha) * drift;
    value += partial;
    magnitudes += magnitude;
    // In another order, any partial may pass through every addition.
    const double added = split.is_in_order ? value : partial * static_cast<double>(split.shards.size());
    tolerance += error + rounding_error(std::abs(partial) + error, split.partial_dtype) +
                 rounding_error(std::abs(added), DType::f32);
  }
  for (const Addend& addend : std::span(problem.output.addends).first(problem.output.addend_count)) {
    const double term = double{addend.scale} * load_element(addend.matrix.at(batch, row, column), addend.matrix.dtype);
    value += term;
    tolerance += rounding_error(std::abs(term) + std::abs(value), DType::f32);
  }
  if (problem.activation != Activation::none) {
    const double sum = std::exchange(value, activated(problem.activation, value));
    const auto moved = [&](double error) { return std::abs(activated(problem.activation, sum + error) - value); };
    tolerance = std::isfinite(sum) ? std::max(moved(tolerance), moved(-tolerance)) + 0x1p-21 * std::abs(sum) : 0;
  }
  return {.value = value,
          .tolerance = problem.d().dtype == DType::i32 ? 0 : tolerance,
          .typical = std::abs(problem.alpha) * magnitudes / std::sqrt(std::max<std::size_t>(a_row.size(), 1))};
}

}  // namespace tileweft::detail::dense
