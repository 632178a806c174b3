#include <set>

#include "comm/split.hpp"
#include "runtime/args/overlap.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using detail::Matrix;

TEST(Tensor, SlicesAndTransposesWithoutCopying) {
  std::array<float, 24> data{};
  const Tensor whole(data.data(), DType::f32, Device::cpu(), {2, 3, 4});
  const Tensor part = whole.slice(1, {1, 3}).transposed();
  EXPECT_EQ(part.data, &data[4]);
  EXPECT_EQ(part.sizes, (Dims{2, 4, 2}));
  EXPECT_EQ(part.strides, (Dims{12, 1, 4}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(whole.slice(1, {2, 4})); }, "2 to 4 is not within a size of 3"));
  EXPECT_TRUE(refuses([&] { static_cast<void>(whole.sizes[3]); }, "has no dimension 3"));
}

TEST(ShardRange, GivesTheFirstRanksOneMore) {
  EXPECT_EQ(shard_range(10, 0, 4), (Range{0, 3}));
  EXPECT_EQ(shard_range(10, 2, 4), (Range{6, 8}));
  EXPECT_EQ(shard_range(2, 3, 4), (Range{2, 2}));
  EXPECT_TRUE(refuses([] { shard_range(10, 0, 0); }, "no shard 0 of 0"));
}

TEST(ShardRange, IsInvertedByOwner) {
  for (int size = 0; size < 40; ++size) {
    for (int ranks = 1; ranks < 10; ++ranks) {
      const detail::comm::Split split(size, ranks);
      ASSERT_EQ(split.end(ranks - 1), size);
      for (int index = 0; index < size; ++index) {
        const Range shard = shard_range(size, split.owner(index), ranks);
        ASSERT_TRUE(shard.begin <= index && index < shard.end);
      }
    }
  }
}

std::set<const std::byte*> addresses_of(const Matrix& matrix) {
  std::set<const std::byte*> addresses;
  for (int index = 0; index < matrix.batches * matrix.rows * matrix.columns; ++index) {
    const std::byte* element =
        matrix.at(index / matrix.columns / matrix.rows, index / matrix.columns % matrix.rows, index % matrix.columns);
    for (int byte = 0; byte < size_of(matrix.dtype); ++byte) addresses.insert(element + byte);
  }
  return addresses;
}

TEST(Overlap, IsNeverMissed) {
  std::array<std::byte, 2000> memory{};
  Dice dice(1);
  const auto any_matrix = [&] {
    return Matrix{&memory.at(1000 + 4 * dice.between(0, 12)),
                  dice.pick({DType::f16, DType::f32}),
                  dice.between(1, 2),
                  dice.between(1, 3),
                  dice.between(1, 3),
                  dice.between(-30, 30),
                  dice.between(-10, 10),
                  dice.between(-3, 3)};
  };
  for (int round = 0; round < 5000; ++round) {
    const Matrix x = any_matrix();
    const Matrix y = any_matrix();
    std::set both = addresses_of(x);
    ASSERT_TRUE(std::ssize(both) == x.batches * x.rows * x.columns * size_of(x.dtype) ||
                detail::may_overlap_itself({x}));
    std::set shared = addresses_of(y);
    both.merge(shared);
    ASSERT_TRUE(shared.empty() || detail::may_overlap({x}, {y}));
  }
}

TEST(Overlap, TellsColumnSlicesOfOneArrayApart) {
  std::array<float, 120> data{};
  const Tensor whole(data.data(), DType::f32, Device::cpu(), {2, 5, 12});
  const auto columns = [&](Range range) { return detail::as_stack(whole.slice(2, range)); };
  EXPECT_FALSE(may_overlap(columns({0, 4}), columns({4, 12})));
  EXPECT_TRUE(may_overlap(columns({0, 5}), columns({4, 12})));
}

}  // namespace
}  // namespace tileweft::test
