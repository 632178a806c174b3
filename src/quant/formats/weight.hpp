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

  [[nodiscard]] std::int64_t rows() const { return batches * n; }
  [[nodiscard]] std::int64_t row_words() const { return ceil_div(k, codes_per_word); }
  [[nodiscard]] const std::uint32_t* row_codes(std::int64_t row) const { return codes.data() + row * row_words(); }
  [[nodiscard]] float scale(std::int64_t row, std::int64_t group) const { return scales[row * groups + group]; }
  [[nodiscard]] float zero(std::int64_t row, std::int64_t group) const {
    return zeros.empty() ? symmetric_zero : zeros[row * groups + group];
  }
};

}  // namespace tileweft::detail::quant
