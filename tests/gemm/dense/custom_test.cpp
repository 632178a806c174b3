#include "tests/gemm/dense/add_once.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

/// The function is compiled only for Hopper, which can run both tiers.
class CustomGemm : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && !HasFailure() && detail::driver::gpu_info(0).architecture != 90)
      GTEST_SKIP() << "it needs Hopper";
  }
};

TEST_F(CustomGemm, EveryElementIsRightAndIsSeenOnce) {
  for (int seed = 0; seed < (gpu_is_emulated() ? 16 : 200); ++seed) {
    Dice dice(seed);
    GemmSpec spec = dice.gemm_spec(520, 300);
    if (spec.beta == 0) spec.activation = dice.activation();
    Trial trial(spec, gpu);
    trial.data = GemmData(spec, {.c = random_array(DType::f32, spec.sizes(spec.m, spec.n), spec.values, seed)});
    trial.ranks = {PlacedGemm(trial.data, gpu, dice.gemm_storage())};
    const PlacedGemm& placed = trial.ranks[0];
    const Array c = placed.c.value_or(Array());
    const GemmOptions options{.alpha = spec.alpha, .bias = view_of(placed.bias), .activation = spec.activation};
    const std::size_t bytes = custom_gemm_workspace_bytes(placed.a.view(), placed.b.view(), placed.d.view(), options);
    const Array workspace(gpu, DType::i8, {static_cast<std::int64_t>(bytes)});
    gemm_adding_once(placed.a.view(), placed.b.view(), placed.d.view(), {detail::as_matrix(c.view()), spec.beta},
                     options, {nullptr, {workspace.view().data, bytes}, dice.pick({0, 2, 6})});
    ASSERT_TRUE(trial.is_right()) << "seed " << seed;
    ASSERT_TRUE(is_all_nan(c) && c.gaps_are_intact()) << "seed " << seed;
  }
}

TEST_F(CustomGemm, RefusesWhatItsKernelsCannotRun) {
  const auto call = [](Device device, DType dtype, std::int64_t rows) {
    return [=] {
      const Array a(device, dtype, {8, 16});
      gemm_adding_once(a.view(), a.view(), Array(device, DType::f32, {rows, 8}).view(), {}, {}, {});
    };
  };
  EXPECT_TRUE(refuses(call(Device::cpu(), DType::f16, 8), "custom_gemm: a is on the CPU", ErrorKind::unsupported));
  EXPECT_TRUE(refuses(call(gpu, DType::i8, 8), "custom_gemm: a is i8, but must be f16 or bf16", ErrorKind::wrong_type));
  EXPECT_TRUE(refuses(call(gpu, DType::f16, 7), "custom_gemm: d has 7 rows"));
}

}  // namespace
}  // namespace tileweft::test
