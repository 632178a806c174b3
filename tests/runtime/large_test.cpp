// Sizes that only a GPU gets through quickly.

#include "tests/support/devices.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tools/harness/gemm/verify.hpp"
#include "tools/harness/gemm/verify_ranks.hpp"

namespace tileweft::test {
namespace {

using Large = OnGpu;

/// Skips the scan of the gaps, which would need two more copies of the output.
testing::AssertionResult sample_is_right(const Trial& trial) {
  const Verdict verdict = verify_ranks(trial.data, trial.sharding, trial.ranks, {.full_check_products = 0x1p28});
  return verdict.passed() ? testing::AssertionSuccess() : testing::AssertionFailure() << verdict.text();
}

void run_on_two_ranks(const Trial& trial) {
  run_ranks({Device::cuda(), Device::cuda()}, [&](World& world) { trial.run(world); },
            {.heap_bytes = trial.sharding.heap_bytes(trial.data.spec)});
}

TEST_F(Large, OutputOfMoreThanTwoBillionElements) {
  const Trial trial({.m = 66000, .n = 33000, .k = 16}, gpu);
  trial.ranks[0].run(nullptr);
  EXPECT_TRUE(sample_is_right(trial));
}

TEST_F(Large, FourBitOutputOfMoreThanTwoBillionElements) {
  const W4Trial trial({.m = 66000, .n = 33000, .k = 16}, WeightSpec{}, gpu);
  trial.placed.run();
  trial.placed.y.copy_to(trial.data.d.view());
  EXPECT_TRUE(verify(trial.data, {}, {.full_check_products = 0x1p28}).passed());
}

TEST_F(Large, GatheredOperandOfMoreThanFourGibibytes) {
  const Trial trial({.m = 270000, .n = 16, .k = 8192}, gpu, {}, {Schedule::all_gather_a, 2});
  run_on_two_ranks(trial);
  EXPECT_TRUE(sample_is_right(trial));
}

TEST_F(Large, InboxOfMoreThanFourGibibytes) {
  const Trial trial({.m = 36000, .n = 32000, .k = 32}, gpu, {}, {Schedule::reduce_scatter_a, 2, Strategy::fused, true});
  run_on_two_ranks(trial);
  EXPECT_TRUE(sample_is_right(trial));
}

TEST_F(Large, ManyWavesOnEverySchedule) {
  for (const Sharding& sharding : every_strategy(2)) {
    const Trial trial({.m = 5003, .n = 4099, .k = 520, .batches = 2, .beta = 1, .bias = true}, gpu, {}, sharding);
    run_on_two_ranks(trial);
    EXPECT_TRUE(sample_is_right(trial));
  }
}

}  // namespace
}  // namespace tileweft::test
