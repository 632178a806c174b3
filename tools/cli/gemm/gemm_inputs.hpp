#pragma once

#include "tools/cli/commands.hpp"
#include "tools/cli/inputs.hpp"

namespace tileweft::cli {

/// The sizes of a product, which its flags and its tensors must agree on.
class ProductSizes {
 public:
  /// It learns from `c`, `bias`, and the left operand, which has this name.
  ProductSizes(const GemmFlags& flags, const Inputs& inputs, const std::string& left);

  /// Learns from the right operand, which is [N, K] after any batch.
  void learn_right(const std::string& name, const Dims& sizes) { learn(name, sizes, n_, k_); }
  /// With these for the sizes that nothing stated.
  [[nodiscard]] harness::GemmSpec spec(DType dtype, std::int64_t m, std::int64_t n, std::int64_t k) const;

 private:
  void learn(const std::string& name, const Dims& sizes, Size& rows, Size& columns);

  const GemmFlags& flags_;
  Size m_;
  Size n_;
  Size k_;
  Size l_;
  bool batched_;
  bool has_c_;
};

/// Sizes and types come from the inputs and the flags, which must agree, or else suit `kind`.
harness::GemmSpec describe_gemm(const GemmFlags& flags, const Inputs& inputs, DeviceKind kind);

/// Reads the inputs, and makes up the rest.
harness::GemmData load_gemm(const harness::GemmSpec& spec, const Inputs& inputs);

}  // namespace tileweft::cli
