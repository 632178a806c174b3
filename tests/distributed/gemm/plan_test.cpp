#include "distributed/gemm/gather/params.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::detail::distributed {
namespace {

using test::Dice;

TEST(Plan, ChunksHoldEachOfTheOtherShardsOnce) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const int ranks = dice.between(2, 8);
    const int rank = dice.between(0, ranks - 1);
    const bool splits_k = dice.flip();
    const Matrix whole = padded_matrix(DType::f16, 2, dice.size(60), dice.size(30));
    GatherProtocol protocol{.whole = whole,
                            .rank = rank,
                            .ranks = ranks,
                            .split = {static_cast<int>(splits_k ? whole.columns : whole.rows), ranks},
                            .splits_k = splits_k,
                            .pulls = true,
                            .chunk_rows = dice.between(1, 9)};
    protocol.row_blocks =
        ceil_div(splits_k ? static_cast<int>(whole.rows) : protocol.split.longest(), protocol.chunk_rows);

    std::vector<int> visits(2 * whole.rows * whole.columns);
    for (int number = 0; number < 2 * protocol.row_blocks * (ranks - 1); ++number) {
      const GatherProtocol::Chunk chunk = protocol.chunk(Phase::receive, number);
      ASSERT_EQ(protocol.number(Phase::receive, chunk), number);
      const comm::Rectangle area = protocol.contents(chunk, (rank + chunk.distance) % ranks);
      for (int i = 0; i < area.rows * area.columns; ++i)
        ++visits.at((area.batch * whole.rows + area.row + i / area.columns) * whole.columns + area.column +
                    i % area.columns);
    }
    for (int i = 0; i < std::ssize(visits); ++i) {
      const auto index = static_cast<int>(splits_k ? i % whole.columns : i / whole.columns % whole.rows);
      ASSERT_EQ(visits[i], protocol.split.owner(index) == rank ? 0 : 1) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace tileweft::detail::distributed
