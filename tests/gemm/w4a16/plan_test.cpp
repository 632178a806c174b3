#include <set>

#include "gemm/w4a16/choice.hpp"
#include "runtime/counters.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using namespace detail::quant;
using namespace detail::w4a16;

GpuModel gpu_of(int sms) { return {.clusters = {0, sms, sms / 2}, .memory_bytes_per_second = 3352e9}; }

W4Shape any_shape(Dice& dice, int sms) {
  return {dice.between(1, 2),   dice.pick({1, 9, 64, 300, 2000}),
          dice.between(1, 150), dice.between(0, 40),
          WeightTile{}.bytes(), sms};
}

testing::AssertionResult covers_every_step_once(const Work& work) {
  std::vector<int> next(work.order.count());
  std::vector<std::vector<int>> sharers(work.shared_tiles);
  std::set<int> lengths;
  for (int block = 0; block < work.blocks; ++block) {
    int shared_steps = 0;
    if (!(Pieces(work, block) != Pieces::end())) return testing::AssertionFailure() << "block " << block << " is idle";
    for (const Piece piece : Pieces(work, block)) {
      if (piece.begin != std::exchange(next.at(piece.tile), piece.end))
        return testing::AssertionFailure() << "a gap or an overlap";
      if (piece.tile >= work.shared_tiles) continue;
      sharers[piece.tile].push_back(block);
      shared_steps += piece.end - piece.begin;
    }
    if (block < work.sharers) lengths.insert(shared_steps);
    if (block < work.sharers && work.last_tile_of(block) > work.first_tile_of(block) + 1)
      return testing::AssertionFailure() << "three pieces";
  }
  for (int tile = 0; tile < work.shared_tiles; ++tile) {
    const auto [first, count] = work.blocks_of(tile);
    if (first != sharers[tile].front() || count != std::ssize(sharers[tile]))
      return testing::AssertionFailure() << "wrong sharers";
  }
  return testing::AssertionResult(std::ranges::count(next, work.steps) == std::ssize(next) && lengths.size() <= 2);
}

TEST(W4a16Plan, EveryChoiceSharesAllTheWorkEvenly) {
  for (int seed = 0; seed < 60; ++seed) {
    Dice dice(seed);
    const W4Shape shape = any_shape(dice, dice.pick({2, 14, 114, 132}));
    for (const W4Choice& choice : w4_choices(shape, gpu_of(shape.sms))) {
      const Work work = work_of(choice, shape);
      ASSERT_TRUE(covers_every_step_once(work)) << seed << ": " << choice.text();
      ASSERT_LE(work.sides() * work.shared_tiles * WeightTile::warp_tiles, counter_count);
    }
  }
}

TEST(W4a16Plan, ALimitIsKeptAndNeedsNoMoreWorkspace) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    W4Shape shape = any_shape(dice, 132);
    const auto bytes = [&](const W4Choice& choice) { return partial_bytes(choice.form, work_of(choice, shape)); };
    const std::size_t advertised = bytes(choose_w4(shape, gpu_of(132)));
    shape.sms = dice.between(2, 131);
    const W4Choice limited = choose_w4(shape, gpu_of(132));
    ASSERT_LE(bytes(limited), advertised);
    const Work work = work_of(limited, shape);
    ASSERT_LE(work.sides() * work.blocks, shape.sms);
  }
}

TEST(W4a16Plan, EveryKernelIsChosenForSomeShape) {
  std::set<int> chosen;
  for (const int tokens : {1, 16, 32, 64, 128, 384, 4096})
    chosen.insert(choose_w4({1, tokens, 224, 32, WeightTile{}.bytes(), 132}, gpu_of(132)).form.tokens);
  EXPECT_EQ(chosen.size(), w4_forms.size());
}

}  // namespace
}  // namespace tileweft::test
