#include "gemm/dense/plan.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <tuple>

#include "planning/placement.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::detail::dense {
namespace {

using test::Dice;

Matrix row_major(std::int64_t rows, std::int64_t columns) {
  return {.dtype = DType::bf16, .rows = rows, .columns = columns, .row_stride = columns};
}

const GpuModel h100{.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}, .memory_bytes_per_second = 3.35e12};

GemmPlan plan(const Matrix& a, const Matrix& b, const Matrix& d, WorkspaceLayout& workspace, int sms = 132) {
  const GemmProblem problem{.a = a, .b = b, .output = Output(d)};
  return plan_gemm(problem, choose_gemm(shape_of(problem, sms), h100), h100, sms, workspace);
}

TEST(Plan, ReadsAlignedOperandsInPlaceAndStagesOthers) {
  WorkspaceLayout workspace;
  const Matrix square = row_major(8192, 8192);
  EXPECT_EQ(plan(square, square.transposed(), square, workspace).kernel, "gemm_sm90_128x256_bf16_k_mn");
  EXPECT_EQ(plan(square, square.transposed(), square.transposed(), workspace).kernel, "gemm_sm90_128x256_bf16_mn_k");
  EXPECT_EQ(workspace.bytes(), 0);
  EXPECT_TRUE(
      plan(row_major(64, 33), row_major(72, 33), row_major(64, 72), workspace).mainloop.a.staged_at.has_value());
  EXPECT_GE(workspace.bytes(), (64 + 72) * 40 * 2);
}

TEST(Plan, SuitsTheShape) {
  const auto choice = [](int m, int n, int k) {
    return choose_gemm({1, m, n, k, Major::k, Major::k, false, 132}, h100);
  };
  EXPECT_EQ(choice(16384, 16384, 16384).tiling, wide_tiling);
  const Tiling few_tokens = choice(4, 20000, 5000).tiling;
  EXPECT_LE(std::min(few_tokens.rows, few_tokens.columns), 64) << "few tokens go on a tile's narrow side";
  const GemmChoice few_tiles = choice(100, 500, 20000);
  EXPECT_GT(std::max(few_tiles.tiling.splits, few_tiles.cut.long_pieces), 2) << "few tiles divide K";
}

TEST(Plan, PicksEveryTileForSomeShape) {
  std::set<std::string> unpicked;
  const auto name = [](const GemmChoice& choice) {
    return fmt::format("{} {}x{}", kernel_prefix(choice.kind), choice.tiling.rows, choice.tiling.columns);
  };
  for (const GemmChoice& choice : gemm_choices({1, 1024, 1024, 1024, Major::k, Major::k, false, 132}, h100))
    unpicked.insert(name(choice));
  Dice dice(3);
  for (int round = 0; round < 4000 && !unpicked.empty(); ++round) {
    const int m = dice.between(1, 8) << dice.between(1, 10);
    const int n = 128 * dice.between(1, 128 >> dice.between(0, 6));
    unpicked.erase(name(choose_gemm({1, m, n, 16 << dice.between(0, 13), Major::k, Major::k, false, 132}, h100)));
  }
  EXPECT_EQ(unpicked, std::set<std::string>{});
}

TEST(Plan, GivesNeighbouringClusterTilesToOneGpc) {
  const ClusterPermutation permutation = permute_by_gpc(66);
  for (int round = 0; round < 4; ++round) {
    EXPECT_EQ(permutation.number_of(5 + 8 * round), 8 + round);
    EXPECT_EQ(permutation.number_of(37 + 7 * round), 40 + round);
  }
}

TEST(Plan, KeepsToALimitOnSms) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const int m = dice.size(3000);
    const int n = dice.size(9000);
    const int k = dice.size(9000);
    const int sms = dice.between(1, 131);
    WorkspaceLayout workspace;
    const Grid grid = plan(row_major(m, k), row_major(n, k), row_major(m, n), workspace, sms).mainloop.grid();
    ASSERT_TRUE(grid.blocks > 0 && grid.blocks <= std::max(sms, 2)) << "seed " << seed;
    ASSERT_LE(grid.cluster_blocks, 2) << "seed " << seed;
  }
}

TEST(Plan, KeepsEveryAccumulatorsSumShort) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const Major a = dice.flip() ? Major::k : Major::mn;
    const Major b = dice.flip() ? Major::k : Major::mn;
    const GemmShape shape{1,
                          dice.size(9000),
                          dice.size(9000),
                          64 << dice.between(8, 16),
                          a,
                          b,
                          dice.flip(),
                          dice.pick({132, 132, 66, 16, 3})};
    const Schedule schedule = schedule_of(choose_gemm(shape, h100), shape, h100);
    const int run = std::min(schedule.k_steps / schedule.tiling.splits, schedule.stream_k.run_steps);
    ASSERT_LE(run * Hopper::depth, 65536) << "seed " << seed;
    ASSERT_LE(partial_bytes(schedule), most_partial_bytes(shape, h100)) << "seed " << seed;
    ASSERT_LE(most_partial_bytes(shape, h100), 50 << 20) << "seed " << seed;
  }
}

TEST(Plan, StreamKTakesEveryStepOnce) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const int clusters = dice.between(1, 132);
    const int tiles = dice.between(1, 300);
    const int steps = dice.between(1, 200);
    const PartialWave wave{tiles % clusters, steps, clusters, dice.between(0, 3)};
    for (const KCut cut : k_cuts(wave)) {
      StreamK stream_k = plan_stream_k(cut, wave);
      stream_k.run_steps = dice.between(1, 300);
      std::vector<int> next(tiles);
      std::vector<int> pieces(tiles);
      for (int cluster = 0; cluster < clusters; ++cluster) {
        for (StreamKCursor cursor(stream_k, steps, clusters, cluster); cursor.tile() < tiles; cursor.advance()) {
          const auto [tile, begin, end] = cursor.run();
          ASSERT_TRUE(begin < end && end - begin <= stream_k.run_steps) << "seed " << seed;
          ASSERT_EQ(std::exchange(next[tile], end), begin) << "seed " << seed;
          if (tile < stream_k.tiles && begin % stream_k.piece_steps.value() == 0) ++pieces[tile];
        }
      }
      ASSERT_EQ(std::ranges::count(next, steps), tiles) << "seed " << seed;
      ASSERT_EQ(std::ranges::count(pieces, stream_k.pieces), stream_k.tiles) << "seed " << seed;
    }
  }
}

TEST(Divisor, Divides) {
  constexpr int largest = std::numeric_limits<int>::max();
  Dice dice(2);
  for (int round = 0; round < 5000; ++round) {
    const int value = dice.between(1, largest >> dice.between(0, 30));
    const int multiple = largest / value * value;
    for (const int number : {0, value - 1, value, multiple - 1, multiple, largest})
      ASSERT_EQ(Divisor(value).divide(number), number / value);
  }
}

TEST(Plan, CoversEveryTileOnce) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const int rows = dice.between(1, 9);
    const int columns = dice.between(1, 9);
    const int batches = dice.between(1, 2);
    const bool bands_of_rows = dice.flip();
    Schedule schedule =
        plan_schedule(wide_tiling, batches, rows * 256, columns * 256, 64, {bands_of_rows}, dice.between(1, 66));
    if (dice.flip()) schedule.permutation = permute_by_gpc(schedule.clusters);
    TileOrder& order = schedule.order;
    order.banded.start_from(dice.between(0, 2500), 256);
    order.along.start_from(dice.between(0, 2500), 256);

    const int halved = dice.flip() ? schedule.halved_tiles : 0;  // A kernel need not halve tiles.
    std::map<std::tuple<int, int, int>, int> visits;
    for (int block = 0; block < schedule.blocks(); ++block) {
      for (const Tile tile : TileRange(schedule, block / 2, ClusterPosition(wide_tiling, block % 2), halved)) {
        ASSERT_EQ(order.number({tile.batch, tile.row / 256, tile.column / 256}), tile.number);
        ASSERT_TRUE(tile.batch < batches && tile.row < rows * 256 && tile.column < columns * 256);
        for (int column = 0; column < tile.columns; column += 128) {
          ASSERT_EQ((++visits[{tile.batch, tile.row, tile.column + column}]), 1);
        }
      }
    }
    ASSERT_EQ(visits.size(), batches * rows * columns * 4) << "seed " << seed;
  }
}

}  // namespace
}  // namespace tileweft::detail::dense
