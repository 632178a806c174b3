#pragma once

#include "runtime/text.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/trial.hpp"
#include "tools/harness/gemm/verify.hpp"
#include "tools/harness/gemm/w4a16_data.hpp"

namespace tileweft::test {

/// The oldest tier has only f16, so there it stands in for bf16.
inline DType runnable(DType dtype) { return gpu_tier() == Tier::sm70 ? DType::f16 : dtype; }

inline GemmSpec runnable(GemmSpec spec) {
  spec.dtype = runnable(spec.dtype);
  return spec;
}

/// A 4-bit GEMM, placed and ready to run.
struct W4Trial {
  W4Trial(const GemmSpec& spec, const QuantizedWeight& weight, Device device, const GemmStorage& storage = {})
      : data(defining_gemm(runnable(spec), weight)), placed(data, weight, device, storage) {}
  W4Trial(const GemmSpec& spec, const WeightSpec& how, Device device, const GemmStorage& storage = {})
      : W4Trial(spec, random_weight(runnable(spec), how), device, storage) {}

  /// Whether every output is right (on integers, exact), and nothing around the outputs was written.
  [[nodiscard]] testing::AssertionResult is_right() const {
    placed.y.copy_to(data.d.view());
    const bool exact = data.spec.values == Values::integers && data.spec.activation == Activation::none;
    const Verdict verdict = verify(data, {}, {.eps = exact ? std::optional(0.0) : std::nullopt});
    if (verdict.passed() && placed.y.gaps_are_intact()) return testing::AssertionSuccess();
    return testing::AssertionFailure() << detail::shape_text(data.a.view().sizes) << " by "
                                       << detail::shape_text(placed.weight.sizes()) << ", " << placed.kernel() << ": "
                                       << (verdict.passed() ? "memory outside y was written" : verdict.text());
  }

  [[nodiscard]] testing::AssertionResult runs_right(const Launch& launch = {}) const {
    placed.run(launch);
    return is_right();
  }

  GemmData data;
  PlacedW4a16 placed;
};

inline WeightSpec any_weight_spec(Dice& dice) {
  return {.group_size = dice.pick({-1, 7, 16, 32, 64, 96, 128, 128, 256}),
          .zeros = dice.pick({Zeros::symmetric, Zeros::integers, Zeros::fractions}),
          .act_order = dice.between(0, 2) == 0,
          .scale_dtype = dice.pick({DType::f16, DType::bf16, DType::f32}),
          .batched = dice.flip()};
}

}  // namespace tileweft::test
