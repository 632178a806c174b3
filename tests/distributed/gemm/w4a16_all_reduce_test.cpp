#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/w4a16_trial.hpp"
#include "tools/harness/gemm/verify_ranks.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(W4a16AllReduce);

TEST_P(W4a16AllReduce, SumsARowParallelLayerOnEveryRank) {
  for (int seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    GemmSpec spec = dice.gemm_spec(300, 400);
    spec.m = dice.pick({1, 1, 7, 40});
    const Sharding sharding{
        Schedule::all_reduce, std::array{1, 2, 3, 4, 8}.at(seed % 5),
        std::array{Strategy::automatic, Strategy::one_shot, Strategy::two_shot, Strategy::unfused}.at(seed % 4),
        dice.flip()};
    const QuantizedWeight weight =
        random_weight(spec, {.group_size = dice.pick({32, 128}), .zeros = Zeros::integers, .act_order = dice.flip()});
    const GemmData data = defining_gemm(spec, weight);
    std::vector<PlacedGemm> ranks;
    std::vector<PackedWeight> shards;
    for (int rank = 0; rank < sharding.ranks; ++rank) {
      ranks.emplace_back(data, device(), GemmStorage{}, sharding, rank);
      shards.emplace_back(weight.shard_rows(shard_range(spec.k, rank, sharding.ranks)), device());
    }
    const auto body = [&](World& world) {
      const PlacedGemm& own = ranks[world.rank()];
      const auto run = [&](Strategy strategy) {
        w4a16_gemm_all_reduce(
            world, own.a.view(), shards[world.rank()], own.d.view(),
            {spec.alpha, spec.beta, view_of(own.c), view_of(own.bias), sharding.f32_partials, strategy});
      };
      EXPECT_TRUE(refuses([&] { run(Strategy::atomic); }, "the strategy is atomic, but must be one of"));
      run(sharding.strategy);
    };
    run_ranks(std::vector(sharding.ranks, device()), body, {.heap_bytes = sharding.heap_bytes(spec)});
    const Verdict verdict = verify_ranks(data, sharding, ranks);
    ASSERT_TRUE(verdict.passed()) << "seed " << seed << ": " << verdict.text();
  }
}

TEST_P(W4a16AllReduce, NeedsNoMoreWorkspaceUnderALimitOfSms) {
  const int share = detail::processor_count(device()) / 2;
  const GemmSpec spec{.m = 1, .n = std::int64_t{128} * share, .k = 2048};
  const W4Trial trial(spec, WeightSpec{}, device());
  const std::array results{Array(device(), spec.out_dtype, {1, spec.n}), Array(device(), spec.out_dtype, {1, spec.n})};
  const std::array memory{detail::allocate(device(), 8U << 20U), detail::allocate(device(), 8U << 20U)};
  const auto body = [&](World& world) {
    const Tensor& y = results.at(world.rank()).view();
    const Workspace workspace{memory.at(world.rank()).get(), w4a16_gemm_all_reduce_workspace_bytes(
                                                                 world, trial.placed.x.view(), trial.placed.weight, y)};
    for (const int sm_limit : {0, share * 5 / 8, 2})
      w4a16_gemm_all_reduce(world, trial.placed.x.view(), trial.placed.weight, y, {.alpha = 0.5F, .f32_partials = true},
                            {world.stream(), workspace, sm_limit});
  };
  run_ranks({device(), device()}, body, {.heap_bytes = 1U << 20U});
  results[1].copy_to(trial.data.d.view());
  EXPECT_TRUE(verify(trial.data).passed());
}

}  // namespace
}  // namespace tileweft::test
