#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/arithmetic.hpp"
#include "tileweft/quantized.hpp"

namespace tileweft::detail::quant {

inline constexpr int codes_per_word = 8;
inline constexpr float symmetric_zero = 8;

/// Code `index` of a row of words, which hold their first code in their lowest bits.
constexpr std::uint32_t code_at(const std::uint32_t* words, std::int64_t index) {
  return words[index / codes_per_word] >> (index % codes_per_word * 4) & 15U;
}

/// The float that a code stands for in E2M1: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with a sign in its highest bit.
constexpr float e2m1_value(int code) {
  const int exponent = code >> 1 & 3;
  const int halves = exponent == 0 ? code & 1 : (2 + (code & 1)) << (exponent - 1);
  return static_cast<float>(halves) * (code < 8 ? 0.5F : -0.5F);
}

/// What every layout is read into. A *row* is one output of one weight in the batch.
struct WeightData {
  bool batched = false;
  std::int64_t batches = 1;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t groups = 0;
  DType scale_dtype = DType::f16;

  std::vector<std::uint32_t> codes = {};    ///< [rows, `row_words`]. Codes past K are 0.
  std::vector<float> scales = {};           ///< [rows, groups], finite values of `scale_dtype`.
  std::vector<float> zeros = {};            ///< The same, of f16. It is empty if all are `symmetric_zero`.
  std::vector<std::int32_t> group_of = {};  ///< [K].
  std::vector<std::string> warnings = {};
  bool is_e2m1 = false;  ///< Whether the codes are floats. There are then no zeros.

  [[nodiscard]] std::int64_t rows() const { return batches * n; }
  [[nodiscard]] std::int64_t row_words() const { return ceil_div(k, codes_per_word); }
  [[nodiscard]] const std::uint32_t* row_codes(std::int64_t row) const { return codes.data() + row * row_words(); }
  [[nodiscard]] float scale(std::int64_t row, std::int64_t group) const { return scales[row * groups + group]; }
  [[nodiscard]] float zero(std::int64_t row, std::int64_t group) const {
    return zeros.empty() ? symmetric_zero : zeros[row * groups + group];
  }
};

}  // namespace tileweft::detail::quant
