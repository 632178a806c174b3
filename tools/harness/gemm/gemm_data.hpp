#pragma once

#include <cstdint>
#include <optional>

#include "gemm/dense/problem.hpp"
#include "tools/harness/array_helpers.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::harness {

/// A whole GEMM to make up.
struct GemmSpec {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::optional<std::int64_t> batches = std::nullopt;
  DType dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  float alpha = 1;
  float beta = 0;
  bool bias = false;
  Values values = Values::normal;
  std::uint64_t seed = 0;
  bool is_tf32 = false;                      ///< Whether f32 operands are to be rounded, as on a GPU.
  Activation activation = Activation::none;  ///< Not across ranks.

  /// [rows, columns], after the batches if there are any.
  [[nodiscard]] Dims sizes(std::int64_t rows, std::int64_t columns) const {
    return batches ? Dims{*batches, rows, columns} : Dims{rows, columns};
  }
  [[nodiscard]] double flops() const { return 2 * element_count({batches.value_or(1), m, n, k}); }
};

struct GemmInputs {
  std::optional<Array> a = std::nullopt;
  std::optional<Array> b = std::nullopt;
  std::optional<Array> c = std::nullopt;
  std::optional<Array> bias = std::nullopt;
};

/// A whole GEMM on the host, and room for its result.
struct GemmData {
  /// Inputs that `spec` needs and that are not `given` are random.
  explicit GemmData(const GemmSpec& spec, const GemmInputs& given = {});

  [[nodiscard]] GemmOptions options() const;
  /// Checks the tensors as `gemm` does.
  [[nodiscard]] detail::dense::GemmProblem problem() const;
  /// Each input read once and the result written once.
  [[nodiscard]] double bytes() const;

  GemmSpec spec;
  Array a;
  Array b;
  std::optional<Array> c;
  std::optional<Array> bias;
  Array d;
};

}  // namespace tileweft::harness
