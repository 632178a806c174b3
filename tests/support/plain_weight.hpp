#pragma once

#include <cstdint>
#include <vector>

#include "tests/support/trial.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft::test {

/// A 4-bit weight with one number to an element: the definition that the library's readers are held to.
struct PlainWeight {
  struct Spec {
    std::int64_t n = 8;
    std::int64_t k = 128;
    std::int64_t group_size = 128;
    std::optional<std::int64_t> batches = std::nullopt;
    bool shared = false;  ///< The batch has one table of scales and zeros.
    bool symmetric = false;
    bool fractional = false;  ///< Zeros that only `float_zero` can hold.
    bool act_order = false;
    DType scale_dtype = DType::f16;
  };

  PlainWeight(const Spec& spec, Dice& dice);
  /// With codes that spread around their zeros, as a trained model's do, about a `mean` of that many usual steps.
  static PlainWeight trained(const Spec& spec, Dice& dice, double mean = 0);
  /// Of any shape that `format` can hold.
  static PlainWeight random(QuantFormat format, Dice& dice);

  /// Written code by code. With `dice`, the tensors get random strides and addresses, and rubbish in their padding.
  [[nodiscard]] QuantizedTensors as(QuantFormat format, Dice* dice = nullptr) const;
  /// These outputs and inputs of each weight in the batch, row-major.
  [[nodiscard]] std::vector<float> values(Range outputs, Range inputs) const;
  [[nodiscard]] std::vector<float> values() const { return values({0, spec.n}, {0, spec.k}); }

  Spec spec;
  std::int64_t groups;
  std::vector<int> codes;     ///< [L, N, K]
  std::vector<float> scales;  ///< [L or 1, N, groups]
  std::vector<float> zeros;   ///< The same.
  std::vector<int> group_of;
};

/// It may be empty.
Range random_range(std::int64_t size, Dice& dice);

/// What `dequantize` gives in f32.
std::vector<float> values_of(const QuantizedWeight& weight);

}  // namespace tileweft::test
