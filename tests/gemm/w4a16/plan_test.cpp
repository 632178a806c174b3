#include <set>

#include "gemm/w4a16/choice.hpp"
#include "runtime/counters.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using namespace detail::quant;
using namespace detail::w4a16;

GpuModel gpu_of(int sms) {
  GpuModel gpu{.memory_bytes_per_second = 4814e9};
  for (int size = 1; size <= max_cluster_blocks; ++size)
    gpu.clusters.at(size) = (size > 2 ? sms * 10 / 11 : sms) / size;
  return gpu;
}

W4Shape any_shape(Dice& dice, int sms) {
  return {dice.between(1, 2),   dice.pick({1, 9, 64, 300, 2000}),
          dice.between(1, 150), dice.between(0, 40),
          WeightTile{}.bytes(), sms};
}

testing::AssertionResult covers_every_step_once(const Work& work) {
  std::vector<int> next(work.order.count());
  for (int cluster = 0; cluster < work.clusters; ++cluster) {
    for (int split = 0; split < work.splits.value(); ++split) {
      int pieces = 0;
      for (const Piece piece : Pieces(work, cluster, split)) {
        if (piece.begin != std::exchange(next.at(piece.tile), piece.end))
          return testing::AssertionFailure() << "a gap or an overlap";
        if (piece.number >= work.stream_k.pieces) return testing::AssertionFailure() << "too many pieces";
        ++pieces;
      }
      if (pieces == 0 || (pieces > 1 && work.splits.value() > 1))
        return testing::AssertionFailure() << "cluster " << cluster << " has " << pieces << " pieces";
    }
  }
  return testing::AssertionResult(std::ranges::count(next, work.steps) == std::ssize(next));
}

TEST(W4a16Plan, EveryChoiceTakesEveryStepOnce) {
  for (int seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const W4Shape shape = any_shape(dice, dice.pick({2, 14, 114, 132}));
    for (const W4Choice& choice : w4_choices(shape, gpu_of(shape.sms))) {
      if (choice.is_gemv) continue;
      const Work work = work_of(choice, shape);
      ASSERT_TRUE(covers_every_step_once(work)) << seed << ": " << choice.text();
      ASSERT_LE(work.sides() * work.stream_k.tiles * choice.form.warps(), counter_count);
    }
  }
}

TEST(W4a16Plan, ALimitIsKeptAndNeedsNoMoreWorkspace) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    W4Shape shape = any_shape(dice, 132);
    const auto bytes = [&](const W4Choice& choice) { return partial_bytes(choice, shape); };
    const std::size_t advertised = bytes(choose_w4(shape, gpu_of(132)));
    shape.sms = dice.between(2, 131);
    const W4Choice limited = choose_w4(shape, gpu_of(132));
    ASSERT_LE(bytes(limited), advertised);
    ASSERT_LE(limited.is_gemv ? limited.places : work_of(limited, shape).blocks(), shape.sms);
  }
}

TEST(W4a16Plan, EveryKernelIsChosenForSomeShape) {
  std::set<std::tuple<bool, int, int>> chosen;
  for (const int tokens : {1, 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 384, 512, 640, 768, 4096}) {
    for (const int lines : {32, 48, 224}) {
      const W4Choice choice = choose_w4({1, tokens, lines, 112, WeightTile{}.bytes(), 132}, gpu_of(132));
      chosen.emplace(choice.is_gemv, choice.form.outputs, choice.form.tokens);
    }
  }
  EXPECT_EQ(chosen.size(), w4_forms.size() + 1);
}

}  // namespace
}  // namespace tileweft::test
