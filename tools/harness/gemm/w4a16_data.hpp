#pragma once

#include <cstdint>
#include <string>

#include "tileweft/w4a16.hpp"
#include "tools/harness/gemm/placed_gemm.hpp"

namespace tileweft::harness {

enum class Zeros : std::uint8_t { symmetric, integers, fractions };

/// How a weight that is made up is quantised.
struct WeightSpec {
  std::int64_t group_size = 128;  ///< -1 for the whole row.
  Zeros zeros = Zeros::symmetric;
  bool act_order = false;
  DType scale_dtype = DType::f16;
  bool batched = true;   ///< Whether a batch of products has a weight for each.
  bool is_e2m1 = false;  ///< It needs symmetric zeros.
};

/// Its codes are uniform, and its scales have either sign. With `Values::integers`, weights are multiples of 1/4, or
/// 1/8 if the zeros have fractions.
QuantizedWeight random_weight(const GemmSpec& spec, const WeightSpec& how);

/// The dense GEMM that defines a 4-bit one, and so verifies it: `a` is x, `b` the weight as x meets it, and `d` is y.
GemmData defining_gemm(const GemmSpec& spec, const QuantizedWeight& weight, GemmInputs given = {});

/// A 4-bit GEMM on its device, with an output full of NaN.
struct PlacedW4a16 {
  /// `data.b` is not read. Of `storage`, `a` is for x and `d` for y.
  PlacedW4a16(const GemmData& data, const QuantizedWeight& quantized, Device device, const GemmStorage& storage = {})
      : PlacedW4a16(data.a.view(), quantized, data.d.view(), data.options(), device, storage) {}
  /// From host tensors. `like_y` gives only a type and sizes.
  PlacedW4a16(const ConstTensor& host_x, const QuantizedWeight& quantized, const ConstTensor& like_y,
              const GemmOptions& host_options, Device device, const GemmStorage& storage = {});

  void run(const Launch& launch = {}) const { w4a16_gemm(x.view(), weight, y.view(), options(), launch); }
  [[nodiscard]] GemmOptions options() const { return {alpha, beta, view_of(c), view_of(bias), false, activation}; }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return w4a16_gemm_workspace_bytes(x.view(), weight, y.view(), options());
  }
  [[nodiscard]] std::string kernel() const;
  /// Each input read once and the result written once.
  [[nodiscard]] double bytes() const;

  Array x;
  PackedWeight weight;
  std::optional<Array> c;
  std::optional<Array> bias;
  Array y;
  float alpha;
  float beta;
  Activation activation;
};

}  // namespace tileweft::harness
