#include <cstring>

#include "tests/support/attention_trial.hpp"

namespace tileweft::test {
namespace {

void compute(const AttentionData& data, Range keys) {
  attention(data.q.view(), data.k.view().slice(1, keys), data.v.view().slice(1, keys), data.o.view(), data.options({}));
}

TEST(VerifyAttention, RejectsZerosAndADroppedBlockAtTheLongestLength) {
  const AttentionData data({.queries = {1, 2}, .keys = {1, 16384}});
  compute(data, {0, 16384});
  EXPECT_TRUE(verify(data).passed());
  const Array right_lse = Array::copy_of(data.lse.view(), Device::cpu(), DType::f32);
  const Array right_o = Array::copy_of(data.o.view(), Device::cpu(), DType::bf16);

  compute(data, {80, 16384});
  const Array wrong_o = Array::copy_of(data.o.view(), Device::cpu(), DType::bf16);
  data.o.assign(right_o.view());
  EXPECT_EQ(verify(data).wrong, 2) << "the log-sum-exp alone";
  data.lse.assign(right_lse.view());
  data.o.assign(wrong_o.view());
  EXPECT_GT(verify(data).wrong, 64) << "the output alone";
  std::memset(data.o.view().data, 0, data.o.bytes());
  EXPECT_GT(verify(data).wrong, 120);
}

TEST(VerifyAttention, FindsAnUnwrittenOutputOutsideItsSample) {
  const AttentionData data({.queries = {1, 500}, .keys = {1, 20}});
  compute(data, {0, 20});
  EXPECT_EQ(verify(data, {.full_check_products = 1}).checked, 4 * 65);
  std::memset(data.o.view().slice(1, {77, 78}).data, 0xFF, 2);
  EXPECT_FALSE(verify(data, {.full_check_products = 1}).passed());
}

TEST(AttentionData, CountsOnlyWhatIsSeen) {
  const AttentionData data({.queries = varlen_side(2, {3, 2}),
                            .keys = varlen_side(1, {1, 10}),
                            .qk_size = 8,
                            .vo_size = 16,
                            .options = {.causal = true, .window = {3, -1}}});
  EXPECT_EQ(data.flops(), 2 * 2 * (1 + 4 + 4) * 24);
  EXPECT_EQ(data.bytes(), 5 * 2 * (48 + 4) + (1 + 5) * 48);
}

}  // namespace
}  // namespace tileweft::test
