#include "runtime/numbers.hpp"
#include "tests/support/closeness.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_FROM_TIER(Norms, sm70);

TEST_P(Norms, MatchARowWorkedOutByHand) {
  const std::vector<float> values{3, -4, 0, 0, 2, 1, 1, 0};
  const Array x = copy_on(device(), {values.data(), DType::f32, Device::cpu(), {1, 4}});
  const Array weight = copy_on(device(), {&values[4], DType::f32, Device::cpu(), {4}});
  rms_norm(x.view(), {weight.view(), 9.75F, 1}, x.view());
  EXPECT_TRUE(is_near(x, {2.25, -2, 0, 0}, rounding_share(DType::f32)));
}

TEST_P(Norms, TakeAnyShapeTypeAndStrides) {
  for (int seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const DType dtype = dice.pick({DType::f16, DType::bf16, DType::f32});
    const std::int64_t columns = seed % 6 == 0 ? dice.pick({4096, 9001}) : dice.size(1100);
    const Dims sizes = dice.flip() ? Dims{dice.size(20), columns} : Dims{dice.between(1, 3), dice.size(5), columns};
    const auto storage = [&] { return seed % 2 == 0 ? Storage{.margin = 64} : dice.storage(); };
    const NormTrial trial(dice, device(), dice.pick({dtype, DType::f32}), columns, {.margin = dice.between(0, 1)});
    const Array x = noise(dice, device(), dtype, sizes, storage());
    const Array y = dice.flip() ? x : poisoned(device(), dtype, sizes, storage());
    const Array residual = noise(dice, device(), dtype, sizes, storage());
    const Array sum = dice.flip() ? residual : poisoned(device(), dtype, sizes, storage());
    const bool adds = dice.flip();
    std::vector<float> rows = values_of(x);
    if (adds)
      std::ranges::transform(rows, values_of(residual), rows.begin(),
                             [&](float a, float b) { return detail::rounded(a + b, dtype); });
    rms_norm(x.view(), trial.norm, y.view(), adds ? RmsNormOptions{residual.view(), sum.view()} : RmsNormOptions{},
             {nullptr, {}, dice.pick({0, 2})});
    ASSERT_TRUE(is_near(y, trial.of(rows), rounding_share(dtype))) << "seed " << seed;
    ASSERT_TRUE(!adds || (values_of(sum) == rows && sum.gaps_are_intact())) << "seed " << seed;
  }
}

TEST_P(Norms, RefuseBadArguments) {
  const Array x(device(), DType::f16, {2, 8});
  const Array y(device(), DType::f16, {2, 8});
  const Array wide(device(), DType::f32, {2, 8});
  EXPECT_TRUE(refuses([&] { rms_norm(x.view(), {}, wide.view()); }, "y is f32", ErrorKind::wrong_type));
  EXPECT_TRUE(refuses([&] { rms_norm(x.view(), {wide.view()}, y.view()); }, "weight is [2, 8], but must be [8]"));
  EXPECT_TRUE(refuses([&] { rms_norm(x.view(), {}, y.view(), {.residual = x.view()}); }, "both residual and sum"));
  EXPECT_TRUE(refuses([&] { rms_norm(x.view(), {}, y.view(), {x.view(), y.view()}); }, "sum overlaps y"));
}

}  // namespace
}  // namespace tileweft::test
