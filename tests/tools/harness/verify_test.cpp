// The check must be able to fail, even at the longest reduction that we benchmark.

#include "tools/harness/gemm/verify.hpp"

#include "runtime/numbers.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

constexpr int longest_k = 53248;
constexpr Sharding eight_ranks{Schedule::reduce_scatter_a, 8};

/// The verdict on a product that leaves out the first `dropped` elements of K.
Verdict without(int dropped, const Sharding& sharding) {
  const GemmData data({.m = 16, .n = 16, .k = longest_k});
  gemm(data.a.view().slice(1, {dropped, longest_k}), data.b.view().slice(1, {dropped, longest_k}), data.d.view());
  return verify(data, sharding);
}

TEST(Verify, AcceptsTheWholeSumAndRejectsAnyPartOfIt) {
  for (const Sharding& sharding : {Sharding(), eight_ranks}) {
    EXPECT_TRUE(without(0, sharding).passed());
    EXPECT_GT(without(64, sharding).wrong, 128) << "one K block";
    EXPECT_GT(without(longest_k / 8, sharding).wrong, 230) << "one rank";
    EXPECT_GT(without(longest_k, sharding).wrong, 240) << "zeros";
  }
}

TEST(Verify, OnIntegersRejectsTheSmallestError) {
  const GemmData data({.m = 8, .n = 8, .k = longest_k, .out_dtype = DType::f32, .values = Values::integers});
  gemm(data.a.view(), data.b.view(), data.d.view());
  EXPECT_TRUE(verify(data, {}, {.eps = 0}).passed());
  float& last = static_cast<float*>(data.d.view().data)[63];
  last = std::nextafter(last, INFINITY);
  EXPECT_TRUE(verify(data, {}, {.eps = 0}).first_wrong.starts_with("d[0, 7, 7]"));
  EXPECT_TRUE(verify(data, {}, {.eps = 1e-5}).passed());
}

TEST(Verify, ASampleFindsAnyWrongTileAndAnyUnwrittenOutput) {
  const GemmData data({.m = 700, .n = 700, .k = 32, .out_dtype = DType::f32});
  const VerifyOptions sparse{.full_check_products = 1};
  const detail::Matrix d = detail::as_matrix(data.d.view());
  Dice dice(5);
  for (int round = 0; round < 10; ++round) {
    gemm(data.a.view(), data.b.view(), data.d.view());
    const Verdict clean = verify(data, {}, sparse);
    ASSERT_TRUE(clean.passed() && clean.checked < 200);
    const int top = dice.between(0, 700 - 128);
    const int left = dice.between(0, 700 - 128);
    const int side = round % 2 == 0 ? 128 : 1;
    for (int i = 0; i < side * side; ++i)
      detail::store_element(d.at(0, top + i / side, left + i % side), d.dtype, side == 1 ? NAN : 0);
    EXPECT_FALSE(verify(data, {}, sparse).passed());
  }
}

}  // namespace
}  // namespace tileweft::test
