#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tileweft/tensor.hpp"

namespace tileweft::harness {

struct Verdict {
  std::int64_t outputs = 0;
  std::int64_t checked = 0;
  std::int64_t wrong = 0;
  int spacing = 1;  ///< A row was checked in every so many, and in a GEMM likewise a column.
  std::string first_wrong;

  [[nodiscard]] bool passed() const { return wrong == 0; }
  [[nodiscard]] std::string text() const;
  /// Takes in that of other outputs.
  void add(const Verdict& other);
};

struct VerifyOptions {
  /// Replaces our bound: the error may be this fraction of the output, or of a typical one if that is larger.
  std::optional<double> eps = std::nullopt;
  /// Past this many products, a sample is checked. It has an output in every tile of every rank, and any
  /// output that is NaN.
  double full_check_products = 0x1p32;
};

/// Whether `got` could be the rounding to `dtype` of a number within `tolerance` of `expected`.
bool is_allowed(float got, double expected, double tolerance, DType dtype);

}  // namespace tileweft::harness
