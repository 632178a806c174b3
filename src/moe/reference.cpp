#include "moe/reference.hpp"

#include <cmath>

#include "gemm/dense/reference.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::moe {
namespace {

double value_in(const Matrix& matrix, std::int64_t batch, std::int64_t row, std::int64_t column) {
  return matrix.data == nullptr ? 0 : load_element(matrix.at(batch, row, column), matrix.dtype);
}

/// An expert's gated values. Their `typical` also counts what an error of the factors would change.
std::vector<Expected> gated_values(const ReferenceLayer& layer, std::int64_t token, int expert) {
  const ExpertsOptions& options = layer.options;
  const std::vector<float> x = dense::reference_row(layer.x, 0, token);
  const auto factor = [&](std::int64_t output) {
    double sum = value_in(layer.gate_up_bias, 0, expert, output);
    for (std::int64_t k = 0; k < std::ssize(x); ++k) sum += x[k] * value_in(layer.gate_up, expert, output, k);
    return sum;
  };
  const bool is_interleaved = options.gating == Gating::interleaved;
  const double limit = options.limit;
  std::vector<Expected> gated;
  for (std::int64_t i = 0; i < layer.down.columns; ++i) {
    const double gate = std::min(factor(is_interleaved ? 2 * i : i), limit);
    const double up = std::clamp(factor(is_interleaved ? 2 * i + 1 : layer.down.columns + i), -limit, limit);
    const double value =
        dense::activated(options.activation, options.gate_scale * gate) / options.gate_scale * (up + options.up_offset);
    gated.push_back({value, std::abs(value) + (std::abs(gate * up) + std::abs(gate * options.up_offset)) / 4});
  }
  return gated;
}

}  // namespace

std::vector<Expected> reference_token(const ReferenceLayer& layer, std::int64_t token) {
  const std::int64_t first = layer.options.first_expert;
  const std::int64_t end = first + layer.down.batches;
  std::vector<Expected> y(layer.x.columns);
  const auto add = [&](std::int64_t column, double factor, Expected term) {
    y[column].value += factor * term.value;
    y[column].typical += std::pow(factor * term.typical, 2);
  };
  for (std::int64_t slot = 0; slot < layer.ids.columns; ++slot) {
    const int id = *reinterpret_cast<const int*>(layer.ids.at(0, token, slot));
    if (id < 0 || id >= layer.options.all_experts.value_or(end)) return {y.size(), {std::nan(""), 0}};
    if (id < first || id >= end) continue;
    const auto expert = static_cast<int>(id - first);
    const double weight = value_in(layer.weights, 0, token, slot);
    const std::vector<Expected> gated = gated_values(layer, token, expert);
    for (std::int64_t column = 0; column < std::ssize(y); ++column) {
      const double bias = value_in(layer.down_bias, 0, expert, column);
      add(column, weight, {bias, bias});
      for (std::int64_t i = 0; i < std::ssize(gated); ++i)
        add(column, weight * value_in(layer.down, expert, column, i), gated[i]);
    }
  }
  for (std::int64_t column = 0; column < std::ssize(y); ++column)
    y[column] = {y[column].value + value_in(layer.c, 0, token, column), std::sqrt(y[column].typical)};
  return y;
}

}  // namespace tileweft::detail::moe
