#include <limits>

#include "tests/support/attention_trial.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(AttentionErrors);

struct Call {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor o;
  AttentionOptions options;
};

/// Whether the call, once changed, is refused before anything is written.
testing::AssertionResult refused(const AttentionTrial& trial, const std::function<void(Call&)>& change,
                                 const std::string& words, ErrorKind kind = ErrorKind::invalid_argument) {
  const PlacedAttention& placed = trial.placed;
  Call call{placed.q.view(), placed.k.view(), placed.v.view(), placed.o.view(), placed.options({})};
  change(call);
  const testing::AssertionResult result =
      refuses([&] { attention(call.q, call.k, call.v, call.o, call.options); }, words, kind);
  return is_all_nan(placed.o) && is_all_nan(placed.lse) ? result : testing::AssertionFailure() << "it wrote";
}

TEST_P(AttentionErrors, NameTheMismatch) {
  const AttentionTrial trial({.batch = 2, .queries = {8, 5}, .keys = {4, 6}}, device());
  EXPECT_TRUE(refused(
      trial, [](Call& c) { c.k.sizes[2] = c.v.sizes[2] = 3; }, "attention: k has 3 heads, which must divide q's 8"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.k.sizes[2] = c.v.sizes[2] = 0; }, "k has 0 heads"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.v.sizes[0] = 1; }, "their batches must match"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.v.sizes[1] = 5; }, "their lengths must match"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.o.sizes[2] = 4; }, "their heads must match"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.k.sizes[3] = 32; }, "their head sizes must match"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.q.sizes[3] = 257; }, "the most is 256"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.q.sizes = {5, 8, 64}; }, "[batch, length, heads, head size]"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.v.dtype = DType::f16; }, "must have q's type", ErrorKind::wrong_type));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.o.dtype = DType::i32; }, "o is i32", ErrorKind::wrong_type));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.o = c.q; }, "o overlaps q"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.o.strides[0] = 0; }, "o overlaps itself"));
}

TEST_P(AttentionErrors, NameTheOption) {
  const AttentionTrial trial({.batch = 2, .queries = {8, 5}, .keys = {4, 6}}, device());
  EXPECT_TRUE(refused(trial, [](Call& c) { c.options.lse = c.o; }, "must be [2, 8, 5]"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.options.sinks = c.q; }, "must be [8]"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.options.window.left = -2; }, "window is (-2, -1)"));
  EXPECT_TRUE(refused(trial, [](Call& c) { c.options.softcap = -1; }, "softcap is -1"));
  EXPECT_TRUE(
      refused(trial, [](Call& c) { c.options.scale = std::numeric_limits<float>::infinity(); }, "scale is inf"));
  EXPECT_TRUE(refused(
      trial, [](Call& c) { c.options.scheduler = std::bit_cast<AttentionScheduler>('\7'); }, "scheduler 7 is unknown"));
}

TEST_P(AttentionErrors, NameTheStarts) {
  const AttentionTrial trial({.queries = varlen_side(2, {3, 4}), .keys = varlen_side(2, {3, 4})}, device());
  const auto with = [&](const Array& starts, const std::string& words, ErrorKind kind = ErrorKind::invalid_argument) {
    const Array valid = integers_on(device(), {0, 3, 7});
    return refused(trial, [&](Call& c) { c.options.varlen = Varlen{valid.view(), starts.view()}; }, words, kind);
  };
  EXPECT_TRUE(with(integers_on(device(), {0, 7}), "cu_seqlens_k has 2"));
  EXPECT_TRUE(with(Array(device(), DType::f32, {3}), "must be i32", ErrorKind::wrong_type));
  if (device().is_cuda()) return;  // The host cannot check values that are on the GPU.
  EXPECT_TRUE(with(integers_on(device(), {0, 4, 3}), "cu_seqlens_k[2] is 3, but must not decrease"));
  EXPECT_TRUE(with(integers_on(device(), {-1, 4, 7}), "cu_seqlens_k[0] is -1"));
  EXPECT_TRUE(with(integers_on(device(), {0, 4, 8}), "k has only 7 tokens"));
}

}  // namespace
}  // namespace tileweft::test
