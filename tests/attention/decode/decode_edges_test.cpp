// Lengths and pages that are out of range, appends, merges, and cases whose results are worked out by hand.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "tests/support/attention_trial.hpp"
#include "tests/support/decode_trial.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::test {
namespace {

using testing::Each;
using Floats = std::vector<float>;
using Ints = std::vector<int>;

TILEWEFT_SUITE_ON_EACH_DEVICE(DecodeEdges);

/// An array in which each of `values` is repeated along the last dimension.
Array filled(Device device, const Floats& values, const Dims& sizes, DType dtype = DType::bf16, Storage storage = {}) {
  Dims strides = sizes;
  strides[-1] = 0;
  std::int64_t step = 1;
  for (int dim = sizes.size() - 2; dim >= 0; step *= sizes[dim--]) strides[dim] = step;
  return Array::copy_of({values.data(), DType::f32, Device::cpu(), sizes, strides}, device, dtype, storage);
}

Array table_on(Device device, const Ints& pages, std::int64_t rows) {
  return Array::copy_of({pages.data(), DType::i32, Device::cpu(), {rows, std::ssize(pages) / rows}}, device,
                        DType::i32);
}

/// Whether the array is `expected`, with each number repeated equally often.
testing::AssertionResult holds(const Floats& expected, const Array& array) {
  const Floats values = values_of(array);
  Floats all;
  for (const float value : expected) all.insert(all.end(), values.size() / expected.size(), value);
  if (testing::Value(values, testing::Pointwise(testing::NanSensitiveFloatNear(1e-5F), all)))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << testing::PrintToString(values);
}

/// Two sequences whose scores are all equal, over four pages of two keys each. The values are 0 to 7.
struct Small {
  explicit Small(Device device, int queries = 1, Storage storage = {})
      : device(device),
        q(filled(device, Floats(2UL * queries), {2, queries, 1, 8})),
        k(filled(device, Floats(8), {4, 2, 1, 8}, DType::bf16, storage)),
        v(filled(device, {0, 1, 2, 3, 4, 5, 6, 7}, {4, 2, 1, 8}, DType::bf16, storage)),
        o(device, DType::f32, {2, queries, 1, 8}),
        lse(device, DType::f32, {2, 1, queries}) {}

  void decode_with(const Ints& lengths, const Ints& pages, DecodeOptions options = {}) const {
    const Array length_list = integers_on(device, lengths);
    const Array table = table_on(device, pages, 2);
    options.cache_seqlens = length_list.view();
    options.block_table = table.view();
    options.lse = lse.view();
    decode(q.view(), k.view(), v.view(), o.view(), options);
    static_cast<void>(values_of(o));  // Waits for the GPU while the lengths and the table still exist.
  }

  /// Appends two keys to each sequence, with the values 10, 20, 30 and 40.
  void append_with(const Ints& lengths, const Ints& pages) const {
    const Array zeros = filled(device, Floats(4), {2, 2, 1, 8});
    const Array values = filled(device, {10, 20, 30, 40}, {2, 2, 1, 8});
    const Array length_list = integers_on(device, lengths);
    const Array table = table_on(device, pages, 2);
    append_to_cache(zeros.view(), values.view(), length_list.view(), k.view(), v.view(), {table.view()});
    static_cast<void>(values_of(v));
  }

  Device device;
  Array q;
  Array k;
  Array v;
  Array o;
  Array lse;
};

TEST_P(DecodeEdges, ABadLengthOrPageIsRefusedOrSpoilsOnlyItsSequence) {
  constexpr int most = std::numeric_limits<int>::max();
  for (const int queries : {1, 17}) {
    for (const auto& [length, page, words] :
         std::vector<std::tuple<int, int, std::string>>{{-1, 1, "cache_seqlens[0] is -1, but must not be negative"},
                                                        {5, 1, "cache_seqlens[0] is 5, but the cache holds 4 keys"},
                                                        {most, 1, "is 2147483647"},
                                                        {3, 4, "block_table[0, 1] is 4, but the cache has 4 pages"},
                                                        {3, -1, "block_table[0, 1] is -1"},
                                                        {3, most, "is 2147483647"}}) {
      const Small small(device(), queries);
      const auto run = [&] { small.decode_with({length, 2}, {0, page, 3, -9}); };
      if (!device().is_cuda()) {
        EXPECT_TRUE(refuses(run, words));
        continue;
      }
      run();
      EXPECT_TRUE(holds({nan, 6.5F}, small.o)) << words;
      EXPECT_TRUE(holds({nan, std::log(2.0F)}, small.lse)) << words;
    }
  }
}

TEST_P(DecodeEdges, ConstantListsDoNotMakeTheKeysConstant) {
  const Small small(device());
  const Array zeros = filled(device(), Floats(4), {2, 2, 1, 8});
  const Array values = filled(device(), {10, 20, 30, 40}, {2, 2, 1, 8});
  const Array before = integers_on(device(), {0, 0});
  const Array after = integers_on(device(), {2, 2});
  const Array table = table_on(device(), {0, 1, 2, 3}, 2);
  DecodeOptions options{.cache_seqlens = after.view(), .block_table = table.view()};
  options.constant_lists = true;
  append_to_cache(zeros.view(), values.view(), before.view(), small.k.view(), small.v.view(), {table.view()});
  decode(small.q.view(), small.k.view(), small.v.view(), small.o.view(), options);
  EXPECT_TRUE(holds({15, 35}, small.o));
}

TEST_P(DecodeEdges, PagesBeforeAWindowMayHaveBeenFreed) {
  const Small small(device());
  small.decode_with({4, 0}, {-1, 2, -1, -1}, {.window = {1, 0}});
  EXPECT_TRUE(holds({4.5F, 0}, small.o));
  EXPECT_TRUE(holds({std::log(2.0F), -inf}, small.lse));
}

TEST_P(DecodeEdges, AppendsAcrossPagesAndAttendsToTheNewKeys) {
  for (const Storage storage : {Storage{}, Storage{Layout::column_major, 3, 1}}) {
    const Small small(device(), 1, storage);
    small.append_with({1, 0}, {2, 0, 3, -1});
    EXPECT_TRUE(holds({20, 1, 2, 3, 4, 10, 30, 40}, small.v));
    EXPECT_TRUE(small.v.gaps_are_intact());
    small.decode_with({1, 0}, {2, 0, 3, -1}, {.appended = 2});
    EXPECT_TRUE(holds({34.0F / 3, 35}, small.o));
  }
}

TEST_P(DecodeEdges, AnAppendThatDoesNotFitIsRefusedOrSpoilsOnlyItsSequence) {
  for (const auto& [length, page, words] : std::vector<std::tuple<int, int, std::string>>{
           {3, 1, "is 3 before appending 2, but the cache holds 4"}, {1, 9, "is 9"}, {-1, 1, "negative"}}) {
    const Small small(device());
    const auto append = [&] { small.append_with({0, length}, {3, -1, 0, page}); };
    if (device().is_cuda()) {
      append();
      small.decode_with({0, length}, {3, -1, 0, page}, {.appended = 2});
      EXPECT_TRUE(holds({15, nan}, small.o)) << words;
      EXPECT_TRUE(holds({0, page == 9 ? 30.0F : 1.0F, 2, 3, 4, 5, 10, 20}, small.v)) << words;
    } else {
      EXPECT_TRUE(refuses(append, words));
      EXPECT_TRUE(holds({0, 1, 2, 3, 4, 5, 6, 7}, small.v));
    }
  }
}

TEST_P(DecodeEdges, ANewKeyWithoutAPageLeavesNoOtherStale) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU refuses it";
  const Small small(device());
  small.append_with({0, 1}, {3, -1, -1, 0});
  small.decode_with({0, 1}, {3, -1, -1, 0}, {.appended = 2, .window = {0, 0}});
  EXPECT_TRUE(holds({20, 40}, small.o));
}

TEST_P(DecodeEdges, ReachesAPageBeyondTwoBillionElements) {
  if (device().is_cuda() && gpu_is_emulated()) GTEST_SKIP() << "the emulator would fill 4 GiB";
  // Only the pages at each end are ever touched.
  const std::int64_t pages = (std::int64_t{1} << 21) + 2;
  const Array cache(device(), DType::bf16, {pages, 16, 1, 64});
  const Array sevens = filled(device(), {7}, {1, 1, 1, 64});
  const Array lengths = integers_on(device(), {0});
  const Array table = table_on(device(), {static_cast<int>(pages) - 1}, 1);
  const Tensor k = cache.view().slice(3, {0, 32});
  const Tensor v = cache.view().slice(3, {32, 64});
  const Tensor added = sevens.view().slice(3, {0, 32});
  append_to_cache(added, added, lengths.view(), k, v, {table.view()});
  std::array<std::uint16_t, 1> last{};
  detail::copy_and_wait(device(), last.data(), v.slice(0, {pages - 1, pages}).data, sizeof last, nullptr);
  EXPECT_EQ(last[0], 0x40E0);
  for (const int queries : {1, 17}) {
    const Array q = filled(device(), Floats(queries), {1, queries, 1, 32});
    const Array o(device(), DType::f32, q.view().sizes);
    decode(q.view(), k, v, o.view(), {.cache_seqlens = lengths.view(), .block_table = table.view(), .appended = 1});
    EXPECT_THAT(values_of(o), Each(7));
  }
}

TEST_P(DecodeEdges, MergesByNaturalLogarithmsAndIgnoresEmptyParts) {
  const float ln3 = std::log(3.0F);
  const Array outputs = filled(device(), {0, nan, 5, nan, nan, 9, 4, nan, nan}, {3, 3, 1, 10});
  const Floats logarithms{0, -inf, 1e4F, -inf, -inf, -1e4F, ln3, -inf, -inf};
  const Array lses = Array::copy_of({logarithms.data(), DType::f32, Device::cpu(), {3, 1, 3}}, device(), DType::f32);
  const Array o(device(), DType::f16, {3, 1, 10}, {.margin = 3});
  const Array lse(device(), DType::f32, {1, 3});
  o.poison();
  merge_attention(outputs.view(), lses.view(), o.view(), {lse.view()});
  EXPECT_TRUE(holds({3, 0, 5}, o));
  EXPECT_THAT(values_of(lse),
              testing::ElementsAre(testing::FloatNear(std::log(4.0F), 1e-5F), -inf, testing::FloatNear(1e4F, 2e-3F)));
  EXPECT_TRUE(o.gaps_are_intact());
  EXPECT_TRUE(refuses([&] { merge_attention(outputs.view(), lse.view(), o.view()); },
                      "lses is [1, 3], but must be 3 of [1, 3]"));
  EXPECT_TRUE(
      refuses([&] { merge_attention(outputs.view().slice(0, {0, 0}), lses.view(), o.view()); }, "from 1 to 4096"));
}

TEST_P(DecodeEdges, NamesBadArguments) {
  const Small small(device());
  const Array three = integers_on(device(), {1, 1, 1});
  const Array table = table_on(device(), {0, 1}, 2);
  const auto refuses_options = [&](const DecodeOptions& options, const std::string& words,
                                   ErrorKind kind = ErrorKind::invalid_argument) {
    return refuses([&] { decode(small.q.view(), small.k.view(), small.v.view(), small.o.view(), options); }, words,
                   kind);
  };
  EXPECT_TRUE(refuses_options({}, "k holds 4 sequences, but with no block_table it must hold 2"));
  EXPECT_TRUE(refuses_options({.block_table = three.view()}, "must have 2 dimensions"));
  EXPECT_TRUE(refuses_options({.block_table = table.view().slice(0, {0, 1})}, "a row for each of 2 sequences"));
  EXPECT_TRUE(refuses_options({three.view(), table.view()}, "cache_seqlens is [3], but must be [2]"));
  EXPECT_TRUE(refuses_options({.block_table = table.view(), .appended = 1}, "there is no cache_seqlens"));
  EXPECT_TRUE(refuses_options({.block_table = table.view(), .appended = -1}, "appended is -1"));
  const Array floats(device(), DType::f32, {2});
  EXPECT_TRUE(refuses_options({floats.view(), table.view()}, "must be i32", ErrorKind::wrong_type));
  const auto append = [&](const Tensor& added, const Tensor& v) {
    return [&, added, v] {
      append_to_cache(added, added, three.view().slice(0, {0, 2}), small.k.view(), v, {table.view()});
    };
  };
  EXPECT_TRUE(refuses(append(small.q.view().slice(3, {0, 4}), small.v.view()), "must be [batch, tokens, 1, 8]"));
  EXPECT_TRUE(refuses(append(small.o.view(), small.v.view()), "new_k is f32", ErrorKind::wrong_type));
  EXPECT_TRUE(refuses(append(small.q.view(), small.k.view()), "overlap"));
}

}  // namespace
}  // namespace tileweft::test
