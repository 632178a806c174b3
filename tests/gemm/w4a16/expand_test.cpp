#include "tests/support/errors.hpp"
#include "tests/support/w4a16_trial.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(W4a16Expand);

TEST_P(W4a16Expand, WritesAnyPartOfTheWeightsThatTheGemmUses) {
  for (int seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const GemmSpec spec{.n = dice.between(1, 270),
                        .k = dice.between(1, 300),
                        .batches = seed % 4 == 0 ? std::optional(2) : std::nullopt,
                        .dtype = dice.pick({DType::f16, DType::bf16}),
                        .seed = static_cast<std::uint64_t>(seed)};
    const QuantizedWeight weight = random_weight(spec, any_weight_spec(dice));
    const auto part_of = [&](std::int64_t all) {
      const int first = dice.pick({0, 0, dice.between(0, static_cast<int>(all))});
      return Range{first, dice.flip() ? all : dice.between(first, static_cast<int>(all))};
    };
    const Range outputs = part_of(spec.n);
    const Range inputs = part_of(spec.k);
    const Array whole = defining_gemm(spec, weight).b;
    const Tensor expected = whole.view().slice(-2, outputs).slice(-1, inputs);
    const Storage aligned{Layout::column_major, static_cast<int>(-outputs.size() & 7), 8};
    const Array w(device(), spec.dtype, expected.sizes, seed % 3 == 0 ? dice.storage() : aligned);
    w.poison();
    w4a16_expand(PackedWeight(weight, device()), w.view(), {outputs.begin, inputs.begin}, {nullptr, {}, 1});
    ASSERT_TRUE(values_of(w) == values_of(Array::copy_of(expected, Device::cpu(), spec.dtype))) << "seed " << seed;
    ASSERT_TRUE(w.gaps_are_intact()) << "seed " << seed;
  }
}

TEST_P(W4a16Expand, RefusesWhatLiesOutsideTheWeight) {
  const PackedWeight weight(random_weight({.n = 8, .k = 16}, {}), device());
  const auto expanding = [&](DType dtype, const Dims& sizes, ExpandOptions options = {}) {
    return [&weight, w = Array(device(), dtype, sizes), options] { w4a16_expand(weight, w.view(), options); };
  };
  EXPECT_TRUE(refuses(expanding(DType::f32, {8, 16}), "w is f32", ErrorKind::wrong_type));
  EXPECT_TRUE(refuses(expanding(DType::f16, {9, 16}), "within the weight, [8, 16]"));
  EXPECT_TRUE(refuses(expanding(DType::f16, {2, 8, 16}), "have its batches"));
  EXPECT_TRUE(refuses(expanding(DType::f16, {8, 16}, {.first_input = 1}), "input 1 on"));
  EXPECT_TRUE(refuses(expanding(DType::f16, {4, 16}, {.first_output = -1}), "output -1"));
}

}  // namespace
}  // namespace tileweft::test
