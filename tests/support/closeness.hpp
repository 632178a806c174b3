#pragma once

#include <cmath>
#include <numeric>
#include <span>

#include "tests/support/trial.hpp"
#include "tools/harness/array_helpers.hpp"

namespace tileweft::test {

/// Normal values on a device. `storage` says how they lie there.
inline Array noise(Dice& dice, Device device, DType dtype, const Dims& sizes, Storage storage = {}) {
  return copy_on(device, random_array(dtype, sizes, Values::normal, dice.between(0, 1 << 20)).view(), storage);
}

/// An output that is full of NaN.
inline Array poisoned(Device device, DType dtype, const Dims& sizes, Storage storage = {}) {
  const Array array(device, dtype, sizes, storage);
  array.poison();
  return array;
}

/// Whether no element errs by more than `share` of its own size plus the typical size, and the gaps are intact. Where
/// NaN is expected, it must be found.
inline testing::AssertionResult is_near(const Array& found, const std::vector<double>& expected, double share) {
  const std::vector<float> values = values_of(found);
  if (values.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  const double squares = std::accumulate(expected.begin(), expected.end(), 0.0,
                                         [](double sum, double x) { return std::isnan(x) ? sum : sum + x * x; });
  const double typical = std::sqrt(squares / static_cast<double>(std::max<std::size_t>(expected.size(), 1)));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(expected[i]) && std::isnan(values[i])) continue;
    if (!(std::abs(values[i] - expected[i]) <= share * (std::abs(expected[i]) + typical)))
      return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", not " << expected[i];
  }
  return found.gaps_are_intact() ? testing::AssertionSuccess() : testing::AssertionFailure() << "it wrote outside";
}

/// The most by which rounding to `dtype` changes a value, as a share of it. For f32, it allows for a few operations.
inline double rounding_share(DType dtype) {
  if (dtype == DType::f32) return 0x1p-20;
  return dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
}

/// A random RMSNorm for rows of `columns`, and its definition.
struct NormTrial {
  NormTrial(Dice& dice, Device device, DType weight_type, std::int64_t columns, Storage storage = {})
      : weight(noise(dice, device, weight_type, {columns}, storage)),
        norm{dice.between(0, 4) > 0 ? std::optional<ConstTensor>(weight.view()) : std::nullopt,
             dice.pick({1e-6F, 0.5F}), dice.pick({0.0F, 1.0F})} {}

  [[nodiscard]] std::vector<double> of(const std::vector<float>& rows) const {
    const std::vector<float> weights = values_of(weight);
    std::vector<double> result;
    for (std::size_t first = 0; first < rows.size(); first += weights.size()) {
      const std::span row = std::span(rows).subspan(first, weights.size());
      const double mean =
          std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / static_cast<double>(row.size());
      for (std::size_t i = 0; i < row.size(); ++i)
        result.push_back(row[i] / std::sqrt(mean + norm.epsilon) *
                         (norm.weight ? weights[i] + double{norm.weight_offset} : 1));
    }
    return result;
  }

  Array weight;
  RmsNorm norm;
};

}  // namespace tileweft::test
