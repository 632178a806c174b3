#include "gemm/dense/direct.hpp"

#include "tests/support/devices.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using DirectGemm = OnGpu;

TEST_F(DirectGemm, EveryChoiceIsRightWithAnyStrides) {
  for (int seed = 0; seed < 96; ++seed) {
    Dice dice(seed);
    GemmSpec spec = dice.gemm_spec(40, seed % 3 == 0 ? 1200 : 70);
    for (std::int64_t* size : {&spec.m, &spec.n, &spec.k}) *size = std::max<std::int64_t>(*size, 1);
    if (spec.batches == 0) spec.batches = 5;
    if (seed % 5 == 0) spec.activation = dice.activation();
    const Trial trial(spec, gpu, dice.gemm_storage());
    const PlacedGemm& placed = trial.ranks[0];
    detail::Arguments arguments("gemm", gpu, "a");
    const detail::dense::GemmProblem problem = detail::dense::check_operands(
        arguments, placed.a.view(), placed.b.view(), placed.d.view(),
        {spec.alpha, spec.beta, view_of(placed.c), view_of(placed.bias), false, spec.activation});
    const detail::dense::DirectChoice choice{detail::dense::direct_forms.at(seed % 2), seed / 2 % 2 == 1, seed / 4 % 4};
    run_direct({.device = gpu, .processors = dice.between(1, 3)}, choice, problem);
    ASSERT_TRUE(trial.is_right()) << "seed " << seed;
  }
}

TEST(DirectPlans, TakeTinyBatchesAndOddKAtFewTokensAlone) {
  const detail::GpuModel h200{.clusters = {0, 132, 66}, .memory_bytes_per_second = 4.8e12};
  const auto is_direct = [&](std::int64_t batches, std::int64_t m, std::int64_t n, std::int64_t k) {
    const auto dense = [&](std::int64_t rows, std::int64_t columns) {
      return detail::Matrix{nullptr, DType::bf16, batches, rows, columns, batches > 1 ? rows * columns : 0, columns, 1};
    };
    return detail::dense::choose_direct({.a = dense(m, k), .b = dense(n, k), .output = detail::Output(dense(m, n))},
                                        h200)
        .has_value();
  };
  EXPECT_TRUE(is_direct(16384, 8, 8, 8));
  EXPECT_TRUE(is_direct(4096, 32, 32, 32));
  EXPECT_TRUE(is_direct(1, 1, 4096, 4099));
  EXPECT_TRUE(is_direct(1, 16, 14336, 4099));
  EXPECT_FALSE(is_direct(1, 1, 4096, 4096));
  EXPECT_FALSE(is_direct(1, 512, 4096, 4099));
  EXPECT_FALSE(is_direct(2048, 64, 64, 64));
  EXPECT_FALSE(is_direct(384, 197, 64, 197));
  EXPECT_FALSE(is_direct(256, 1, 2048, 128));
  EXPECT_FALSE(is_direct(64, 16, 1408, 2048));
}

}  // namespace
}  // namespace tileweft::test
