#include <cmath>
#include <set>

#include "quant/formats/weight.hpp"
#include "runtime/numbers.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/plain_weight.hpp"

namespace tileweft::test {
namespace {

TEST(Shards, HoldTheirPartOfAnyWeight) {
  Dice dice(4);
  for (int round = 0; round < 100; ++round) {
    SCOPED_TRACE(round);
    const PlainWeight plain = PlainWeight::random(QuantFormat::float_zero, dice);
    const Range outputs = random_range(plain.spec.n, dice);
    const Range inputs = random_range(plain.spec.k, dice);
    const QuantizedWeight part =
        QuantizedWeight(plain.as(QuantFormat::float_zero)).shard_columns(outputs).shard_rows(inputs);
    ASSERT_EQ(values_of(part), plain.values(outputs, inputs));
    const std::set used(plain.group_of.begin() + inputs.begin, plain.group_of.begin() + inputs.end);
    ASSERT_EQ(part.groups(), std::ssize(used));
    // Reading clears what follows the last code, so this shows that the shard had nothing there.
    ASSERT_EQ(QuantizedWeight(part.tensors()).data().codes, part.data().codes);
  }
}

TEST(Shards, CutInsideGroups) {
  Dice dice(5);
  const PlainWeight plain({.k = 384}, dice);
  const QuantizedWeight whole(plain.as(QuantFormat::gptq));
  for (const auto& [rank, groups] : {std::pair(0, 1), {1, 2}, {2, 2}, {3, 1}}) {
    const Range inputs{96 * rank, 96 * (rank + 1)};
    EXPECT_EQ(whole.shard_rows(inputs).groups(), groups);
    EXPECT_EQ(values_of(whole.shard_rows(inputs)), plain.values({0, 8}, inputs));
  }
}

TEST(Shards, RenumberTheGroupsThatTheyKeepInOrder) {
  Dice dice(6);
  PlainWeight plain({.k = 256, .group_size = 32, .act_order = true}, dice);
  std::ranges::copy(std::array{7, 2, 7, 4, 2}, plain.group_of.begin() + 64);
  const QuantizedWeight part = QuantizedWeight(plain.as(QuantFormat::gptq)).shard_rows({64, 69});
  EXPECT_THAT(part.data().group_of, testing::ElementsAre(2, 0, 2, 1, 0));
  EXPECT_EQ(values_of(part), plain.values({0, 8}, {64, 69}));
}

TEST(Shards, MustLieWithinTheWeight) {
  const QuantizedWeight weight = quantize(random_array(DType::f16, {4, 9}, Values::normal, 1).view());
  EXPECT_TRUE(refuses([&] { static_cast<void>(weight.shard_columns({0, 5})); },
                      "shard_columns: outputs are 0 to 5, but must be within 0 to 4"));
  EXPECT_TRUE(refuses([&] { static_cast<void>(weight.shard_rows({-1, 2})); }, "shard_rows: inputs are -1 to 2"));
  EXPECT_TRUE(refuses([&] { static_cast<void>(weight.shard_rows({3, 2})); }, "inputs are 3 to 2"));
}

TEST(Shards, JoinAgain) {
  Dice dice(8);
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const PlainWeight plain = PlainWeight::random(QuantFormat::float_zero, dice);
    const QuantizedWeight whole(plain.as(QuantFormat::float_zero));
    const Range middle = random_range(plain.spec.n, dice);
    const std::array parts{whole.shard_columns({0, middle.begin}), whole.shard_columns(middle),
                           whole.shard_columns({middle.end, plain.spec.n})};
    ASSERT_TRUE(parts[0].can_join(parts[2]));
    ASSERT_EQ(values_of(join_columns(parts)), plain.values());
  }
}

TEST(Shards, JoinWithOrWithoutZeros) {
  Dice dice(9);
  const PlainWeight symmetric({.symmetric = true}, dice);
  const PlainWeight with_zeros({.n = 3}, dice);
  std::vector<float> expected = symmetric.values();
  std::ranges::copy(with_zeros.values(), std::back_inserter(expected));
  const std::array parts{QuantizedWeight(symmetric.as(QuantFormat::gptq_v2)),
                         QuantizedWeight(with_zeros.as(QuantFormat::gptq_v2))};
  EXPECT_EQ(values_of(join_columns(parts)), expected);
}

TEST(Shards, JoinOnlyIfTheirInputsAgree) {
  Dice dice(10);
  const auto weight = [&](const PlainWeight::Spec& spec) {
    return QuantizedWeight(PlainWeight(spec, dice).as(QuantFormat::gptq_v2));
  };
  const QuantizedWeight first = weight({.group_size = 32});
  for (const auto& [other, words] : {std::pair(weight({.k = 64, .group_size = 32}), "they are [8, 128] and [8, 64]"),
                                     {weight({.group_size = 32, .act_order = true}), "in different groups"},
                                     {weight({.group_size = 32, .scale_dtype = DType::bf16}), "are f16 and bf16"}}) {
    EXPECT_FALSE(first.can_join(other));
    EXPECT_TRUE(refuses([&] { join_columns(std::array{first, other}); }, words));
  }
  EXPECT_TRUE(refuses([&] { join_columns({}); }, "one weight or more"));
}

/// Whether each value went to the nearest code and moved by less than two steps, and each group's codes span about the
/// range of its values.
testing::AssertionResult is_nearest(const std::vector<float>& exact, const QuantizedWeight& weight, bool symmetric) {
  const detail::quant::WeightData& data = weight.data();
  const std::vector<float> values = values_of(weight);
  std::vector<std::pair<float, float>> ranges(data.scales.size());
  for (std::int64_t index = 0; index < std::ssize(exact); ++index) {
    const std::int64_t row = index / data.k;
    const int group = data.group_of[index % data.k];
    auto& [least, most] = ranges[row * data.groups + group];
    least = std::min(least, exact[index]);
    most = std::max(most, exact[index]);
    const float scale = data.scale(row, group);
    const float zero = data.zero(row, group);
    const float clipped = std::clamp(exact[index], -zero * scale, (15 - zero) * scale);
    if (std::abs(values[index] - clipped) > 0.50001F * scale || std::abs(values[index] - exact[index]) > 2 * scale) {
      return testing::AssertionFailure() << exact[index] << " became " << values[index];
    }
  }
  for (std::size_t cell = 0; cell < ranges.size(); ++cell) {
    const auto [least, most] = ranges[cell];
    if (data.scales[cell] > (symmetric ? 2 * std::max(-least, most) : most - least) / 15 * 1.04F + 0x1p-24F) {
      return testing::AssertionFailure() << least << " to " << most << " has the scale " << data.scales[cell];
    }
  }
  return testing::AssertionSuccess();
}

TEST(Quantize, RoundsToTheNearestCode) {
  Dice dice(7);
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const std::int64_t k = round == 0 ? 0 : dice.size(300);
    const Dims sizes = dice.flip() ? Dims{dice.size(40), k} : Dims{2, dice.size(20), k};
    const DType dtype = dice.pick({DType::f16, DType::bf16, DType::f32});
    const Array source =
        Array::copy_of(random_array(dtype, sizes, Values::normal, round).view(), Device::cpu(), dtype, dice.storage());
    const QuantizeOptions options{.group_size = dice.pick({-1, 1, 7, 32, 128}), .symmetric = dice.flip()};
    const QuantizedWeight weight = quantize(source.view(), options);
    ASSERT_EQ(weight.sizes(), sizes);
    ASSERT_EQ(weight.scale_dtype(), dtype == DType::bf16 ? DType::bf16 : DType::f16);
    ASSERT_EQ(weight.groups(), detail::ceil_div(k, options.group_size == -1 ? 300 : options.group_size));
    ASSERT_TRUE(!options.symmetric || weight.data().zeros.empty());
    ASSERT_TRUE(is_nearest(values_of(source), weight, options.symmetric));
  }
}

TEST(Quantize, LosesLessThanTheRangeOfTheExtremesAndShrinksNothing) {
  const Array source = random_array(DType::f32, {2000, 128}, Values::normal, 1);
  const std::vector<float> exact = values_of(source);
  for (const bool symmetric : {false, true}) {
    const std::vector<float> values = values_of(quantize(source.view(), {.symmetric = symmetric}));
    double squares = 0;
    double of_extremes = 0;
    double parallel = 0;
    for (std::size_t first = 0; first < exact.size(); first += 128) {
      const auto [least, most] = std::ranges::minmax(std::span(exact).subspan(first, 128));
      const double step = (symmetric ? 2.0 * std::max(-least, most) : most - least) / 15;
      const double zero = symmetric ? 8 : std::round(-least / step);
      for (std::size_t i = first; i < first + 128; ++i) {
        of_extremes +=
            std::pow((std::clamp(std::round(exact[i] / step + zero), 0.0, 15.0) - zero) * step - exact[i], 2);
        squares += std::pow(values[i] - exact[i], 2);
        parallel += (values[i] - exact[i]) * exact[i];
      }
    }
    EXPECT_LT(squares / of_extremes, 0.96);
    EXPECT_LT(std::abs(parallel) / static_cast<double>(exact.size()), 0.002);
  }
}

TEST(Quantize, KeepsAGroupThatAlreadyUsesTheWholeRangeOfCodes) {
  std::vector<float> values(128);
  for (int i = 0; i < 128; ++i) values[i] = static_cast<float>(i * 7 % 16 - 6) * 0.375F;
  EXPECT_EQ(values_of(quantize({values.data(), DType::f32, Device::cpu(), {1, 128}}, {.symmetric = false})), values);
}

TEST(Quantize, TakesExtremeValuesAndRefusesImpossibleOnes) {
  std::vector<float> values{0, 0, 1e-9F, -1e-9F, 1e7F, 2e7F};
  const ConstTensor tensor(values.data(), DType::f32, Device::cpu(), {3, 2});
  for (const bool symmetric : {false, true}) {
    EXPECT_TRUE(is_nearest(values, quantize(tensor, {.symmetric = symmetric, .scale_dtype = DType::bf16}), symmetric));
    EXPECT_TRUE(
        is_nearest({0, 0, 1e-9F, -1e-9F}, quantize(tensor.slice(0, {0, 2}), {.symmetric = symmetric}), symmetric));
  }
  EXPECT_TRUE(refuses([&] { quantize(tensor); }, "overflows f16; set scale_dtype to bf16"));
  EXPECT_TRUE(refuses([&] { quantize(tensor, {.group_size = -2}); }, "quantize: group_size is -2"));
  EXPECT_TRUE(refuses([&] { quantize(tensor, {.scale_dtype = DType::f32}); }, "f16 or bf16", ErrorKind::wrong_type));
  values[3] = NAN;
  EXPECT_TRUE(refuses([&] { quantize(tensor); }, "weight[1, 1] is nan"));
}

TEST(Dequantize, WritesAnyLayoutAndNothingElse) {
  Dice dice(8);
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    const PlainWeight plain({.n = 19, .k = 45, .group_size = 16, .batches = 2}, dice);
    const Array out(Device::cpu(), dtype, {2, 19, 45},
                    {.layout = Layout::column_major, .line_padding = 3, .margin = 5});
    out.poison();
    dequantize(QuantizedWeight(plain.as(QuantFormat::awq)), out.view());
    std::vector<float> expected = plain.values();
    for (float& value : expected) value = detail::rounded(value, dtype);
    EXPECT_EQ(values_of(out), expected);
    EXPECT_TRUE(out.gaps_are_intact());
  }
}

TEST(Dequantize, RoundsOnce) {
  // (1 + 2^-11) * (1 + 2^-25) is just above a tie between two values of f16, and its nearest float is that tie.
  const std::uint32_t code = 2;
  const std::array pair{-0x1p-24F, (1 + 0x1p-11F) / 2};
  const QuantizedWeight weight({.format = QuantFormat::float_zero,
                                .qweight = {&code, DType::i32, Device::cpu(), {1, 1}},
                                .scales = {pair.data(), DType::f32, Device::cpu(), {1, 1, 2}},
                                .k = 1});
  std::uint16_t out = 0;
  dequantize(weight, {&out, DType::f16, Device::cpu(), {1, 1}});
  EXPECT_EQ(detail::from_f16(out), 1 + 0x1p-10F);
  EXPECT_TRUE(refuses([&] { dequantize(weight, {&out, DType::f16, Device::cpu(), {1, 2}}); }, "the weight is [1, 1]"));
  EXPECT_TRUE(refuses([&] { dequantize(weight, {&out, DType::f16, Device::cuda(), {1, 1}}); }, "must be on cpu"));
}

}  // namespace
}  // namespace tileweft::test
