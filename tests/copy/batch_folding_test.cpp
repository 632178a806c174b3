#include "copy/batch_folding.hpp"

#include "tests/support/w4a16_trial.hpp"

namespace tileweft::test {
namespace {

using FoldedBatches = OnGpu;

/// What a plan makes of x[:, :-1] times a weight of [outputs, 4096]: the batches, and the bytes of workspace.
std::pair<std::int64_t, std::size_t> folded(std::int64_t batches, std::int64_t rows, std::int64_t outputs,
                                            int dropped = 1) {
  detail::Matrix x = detail::padded_matrix(DType::bf16, batches, rows + dropped, 4096);
  x.rows = rows;
  detail::Output output(detail::padded_matrix(DType::bf16, batches, rows, outputs));
  detail::WorkspaceLayout workspace;
  detail::BatchFolding().plan(x, output, workspace);
  return {output.matrix.batches, workspace.bytes()};
}

TEST(FoldingPlans, CopyOnlyWhereShortBatchesWouldCostMore) {
  EXPECT_EQ(folded(256, 8, 4096), std::pair(1L, 256UL * 8 * 4096 * 2 + detail::memory_alignment));
  EXPECT_EQ(folded(256, 8, 4096, 0), std::pair(1L, 0UL));
  EXPECT_EQ(folded(8, 2047, 4096), std::pair(8L, 0UL));
  EXPECT_EQ(folded(64, 200, 16), std::pair(64L, 0UL));
}

/// Enough short batches that copying all of x, c and the result pays.
constexpr GemmSpec short_batches{
    .m = 3, .n = 24, .k = 40, .batches = 260, .beta = 2, .bias = true, .values = Values::integers};
/// The batches of a column-major array cannot be viewed as more rows.
constexpr Storage by_columns{.layout = Layout::column_major, .margin = 8};

TEST_F(FoldedBatches, GiveTheDenseProduct) {
  for (const GemmStorage& storage :
       {GemmStorage{}, {.a = by_columns}, {.a = by_columns, .c = by_columns, .d = by_columns}}) {
    Trial trial(short_batches, gpu);
    trial.data = GemmData(short_batches, {.b = random_array(DType::bf16, {24, 40}, Values::integers, 1)});
    trial.ranks = {PlacedGemm(trial.data, gpu, storage)};
    EXPECT_EQ(trial.ranks[0].needs(nullptr).workspace_bytes > 0, storage.a.layout == Layout::column_major);
    trial.ranks[0].run(nullptr);
    EXPECT_TRUE(trial.is_right());
  }
}

TEST_F(FoldedBatches, GiveThe4BitProduct) {
  for (const bool act_order : {false, true}) {
    const W4Trial trial(short_batches, WeightSpec{.group_size = 8, .act_order = act_order, .batched = false}, gpu,
                        {.a = by_columns, .c = by_columns, .d = by_columns});
    EXPECT_TRUE(trial.runs_right());
  }
}

}  // namespace
}  // namespace tileweft::test
