#include "quant/formats/weight.hpp"
#include "runtime/numbers.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/plain_weight.hpp"

namespace tileweft::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Words = std::vector<std::uint32_t>;
using Floats = std::vector<float>;

constexpr std::array all_formats{QuantFormat::gptq, QuantFormat::gptq_v2, QuantFormat::awq,
                                 QuantFormat::compressed_tensors, QuantFormat::float_zero};

ConstTensor view(const Words& words, const Dims& sizes) { return {words.data(), DType::i32, Device::cpu(), sizes}; }
ConstTensor view(const Floats& floats, const Dims& sizes) { return {floats.data(), DType::f32, Device::cpu(), sizes}; }

/// Eight outputs of one input, whose code is 0 and whose scale is -1, so that the weight's values are its zeros.
QuantizedWeight zeros_from(std::uint32_t word, QuantFormat format, GptqZeros reading = GptqZeros::automatic) {
  const bool outputs_first = format == QuantFormat::compressed_tensors;
  const Dims sizes = outputs_first ? Dims{8, 1} : Dims{1, 8};
  return QuantizedWeight({.format = format,
                          .qweight = view(Words(8), format == QuantFormat::awq ? Dims{1, 1} : sizes),
                          .scales = view(Floats(8, -1), sizes),
                          .zeros = view(Words{word}, {1, 1}),
                          .k = 1,
                          .gptq_zeros = reading});
}

testing::AssertionResult is_refused(const QuantizedTensors& tensors, const std::string& words,
                                    ErrorKind kind = ErrorKind::invalid_argument) {
  return refuses([&] { const QuantizedWeight weight(tensors); }, words, kind);
}

QuantizedTensors sample(QuantFormat format, bool act_order = false) {
  Dice dice(1);
  return PlainWeight({.n = 32, .k = 256, .group_size = 32, .act_order = act_order}, dice).as(format);
}

TEST(QuantFormats, DecodeKnownWords) {
  const Floats less_eight{-7, -6, -5, -4, -3, -2, -1, 0, 7, -8, 1, 6, 2, 5, 3, 4};
  const Words plain{0x87654321, 0xCBDAE90F};
  const Words mixed{0x86427531, 0xCDE0BA9F};
  const auto decoded = [](QuantFormat format, const ConstTensor& qweight, const ConstTensor& scales) {
    return values_of(QuantizedWeight({.format = format, .qweight = qweight, .scales = scales}));
  };
  const Floats ones(16, 1);
  EXPECT_EQ(decoded(QuantFormat::gptq, view(plain, {2, 1}), view(ones, {1, 1})), less_eight);
  EXPECT_EQ(decoded(QuantFormat::compressed_tensors, view(plain, {1, 2}), view(ones, {1, 1})), less_eight);
  EXPECT_EQ(decoded(QuantFormat::awq, view(mixed, {1, 2}), view(ones, {1, 16})), less_eight);

  const Words pairs{0x38004800, 0x34004780};  // {8, 0.5} and {7.5, 0.25}
  EXPECT_THAT(
      decoded(QuantFormat::float_zero, view(mixed, {1, 2}), {pairs.data(), DType::f16, Device::cpu(), {1, 2, 2}}),
      ElementsAre(-3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0, 1.875, -1.875, 0.375, 1.625, 0.625, 1.375, 0.875, 1.125));
  EXPECT_THAT(decoded(QuantFormat::float_zero, view(plain, {1, 1}), view(Floats{0, 1}, {1, 1, 2})),
              ElementsAre(1, 5, 2, 6, 3, 7, 4, 8));
  EXPECT_THAT(values_of(QuantizedWeight({.format = QuantFormat::compressed_tensors,
                                         .qweight = view(Words{0xF78}, {1, 1}),
                                         .scales = view(ones, {1, 1}),
                                         .k = 3})),
              ElementsAre(0, -1, 7));
}

TEST(QuantFormats, DecodeKnownZeros) {
  const Floats zeros{8, 7, 9, 1, 15, 6, 10, 5};
  EXPECT_EQ(values_of(zeros_from(0x5A6F1978, QuantFormat::gptq_v2)), zeros);
  EXPECT_EQ(values_of(zeros_from(0x495E0867, QuantFormat::gptq)), zeros);
  EXPECT_EQ(values_of(zeros_from(0x5617AF98, QuantFormat::awq)), zeros);
  EXPECT_THAT(values_of(zeros_from(0x5A6F3078, QuantFormat::compressed_tensors)),
              ElementsAre(8, 7, 0, 3, 15, 6, 10, 5));
}

TEST(QuantFormats, SymmetricGptqHasZerosOfEightInBothVersions) {
  for (const auto& [format, word] : {std::pair(QuantFormat::gptq, 0x77777777U), {QuantFormat::gptq_v2, 0x88888888U}}) {
    const QuantizedWeight weight({.format = format,
                                  .qweight = view(Words(128, 0x88888888), {16, 8}),
                                  .scales = view(Floats(8, 1), {1, 8}),
                                  .zeros = view(Words{word}, {1, 1})});
    EXPECT_EQ(values_of(weight), Floats(1024, 0));
    EXPECT_THAT(weight.data().zeros, IsEmpty());
  }
}

TEST(QuantFormats, GptqZerosStoredAsFifteenAreReadAsChosen) {
  const Floats zeros{8, 7, 0, 3, 15, 6, 10, 5};
  EXPECT_TRUE(refuses([] { zeros_from(0x495E1F67, QuantFormat::gptq); }, "set gptq_zeros"));
  EXPECT_EQ(values_of(zeros_from(0x495E1F67, QuantFormat::gptq, GptqZeros::borrow)), zeros);
  // Nothing follows the last zero of a word, so every writer means 0 by it.
  EXPECT_THAT(values_of(zeros_from(0xF7777767, QuantFormat::gptq)), ElementsAre(8, 7, 8, 8, 8, 8, 8, 0));
  EXPECT_EQ(values_of(zeros_from(0x495E2F67, QuantFormat::gptq, GptqZeros::wrap)), zeros);
  EXPECT_THAT(values_of(zeros_from(0xFFFFFF67, QuantFormat::gptq, GptqZeros::add_one)),
              ElementsAre(8, 7, 16, 16, 16, 16, 16, 16));
}

TEST(QuantFormats, AFewGptqZerosThatAreAllEightAreReadAsChosen) {
  EXPECT_TRUE(refuses([] { zeros_from(0x88888888, QuantFormat::gptq); }, "as_stored if it is version 2"));
  EXPECT_THAT(values_of(zeros_from(0x88888888, QuantFormat::gptq, GptqZeros::borrow)), Each(9));
  EXPECT_THAT(values_of(zeros_from(0x88888888, QuantFormat::gptq, GptqZeros::as_stored)), Each(8));
}

TEST(QuantFormats, PaddingAmongGptqZerosRaisesNoDoubt) {
  const QuantizedWeight weight({.format = QuantFormat::gptq,
                                .qweight = view(Words(3), {1, 3}),
                                .scales = view(Floats(3, 1), {1, 3}),
                                .zeros = view(Words{0xFFFFF777}, {1, 1})});
  EXPECT_THAT(values_of(weight), Each(-8));
}

TEST(QuantFormats, TheSizeOfGroupsIsInferredOnlyIfOneIsPlausible) {
  Dice dice(4);
  for (const auto& [k, size, is_evident] : {std::tuple(4096, 128, true),
                                            {256, 128, true},
                                            {200, 200, true},
                                            {1536, 96, true},
                                            {96, 24, true},
                                            {10944, 128, true},
                                            {960, 128, false},
                                            {960, 120, false},
                                            {192, 96, false},
                                            {1000, 128, false},
                                            {1024, 100, false},
                                            {208, 80, false}}) {
    const PlainWeight plain({.n = 2, .k = k, .group_size = size}, dice);
    QuantizedTensors tensors = plain.as(QuantFormat::awq);
    tensors.group_size = std::nullopt;
    if (is_evident) {
      EXPECT_EQ(values_of(QuantizedWeight(tensors)), plain.values()) << k;
    } else {
      EXPECT_TRUE(is_refused(tensors, "set group_size")) << k;
    }
  }
}

TEST(QuantFormats, PaddingIsNotTakenForInputs) {
  Dice dice(5);
  for (const QuantFormat format : {QuantFormat::gptq, QuantFormat::compressed_tensors, QuantFormat::float_zero}) {
    for (const int k : {121, 127}) {
      QuantizedTensors tensors = PlainWeight({.k = k}, dice).as(format);
      tensors.k = std::nullopt;
      EXPECT_TRUE(is_refused(tensors, "from 121 to 128 inputs; set in_features"));
    }
  }
}

TEST(QuantFormats, ReadAnyShapeAndGiveItBack) {
  Dice dice(2);
  for (int round = 0; round < 150; ++round) {
    SCOPED_TRACE(round);
    const QuantFormat format = all_formats[round % all_formats.size()];
    const PlainWeight plain = PlainWeight::random(format, dice);
    const QuantizedWeight weight(plain.as(format, &dice));
    const auto& [n, k] = std::pair(plain.spec.n, plain.spec.k);
    ASSERT_EQ(weight.sizes(), (plain.spec.batches ? Dims{plain.spec.batches.value_or(1), n, k} : Dims{n, k}));
    ASSERT_EQ(weight.groups(), plain.groups);
    ASSERT_EQ(values_of(weight), plain.values());
    // Equal words also show that the rubbish in the padding is gone.
    ASSERT_EQ(weight.data().codes, QuantizedWeight(plain.as(QuantFormat::float_zero)).data().codes);

    const QuantizedTensors tensors = weight.tensors();
    if (!plain.spec.fractional) {
      ASSERT_EQ(tensors.format, QuantFormat::gptq_v2);
    }
    const QuantizedWeight again(tensors);
    ASSERT_EQ(again.sizes(), weight.sizes());
    ASSERT_EQ(again.scale_dtype(), plain.spec.scale_dtype);
    ASSERT_EQ(values_of(again), plain.values());
  }
}

TEST(QuantFormats, ReadAWeightLargeEnoughForThreads) {
  Dice dice(3);
  const PlainWeight plain({.n = 777, .k = 341, .act_order = true}, dice);
  const Floats expected = plain.values();
  for (const QuantFormat format : all_formats) {
    EXPECT_EQ(values_of(QuantizedWeight(QuantizedWeight(plain.as(format)).tensors())), expected);
  }
}

TEST(QuantFormats, AZeroOfSixteenSurvivesWithBf16Scales) {
  const std::vector<std::uint16_t> scales(8, detail::to_bf16(0x1.02p100F));
  const QuantizedWeight weight({.format = QuantFormat::gptq,
                                .qweight = view(Words(8, 0x87654321), {1, 8}),
                                .scales = {scales.data(), DType::bf16, Device::cpu(), {1, 8}},
                                .zeros = view(Words{0x495E1F67}, {1, 1}),
                                .gptq_zeros = GptqZeros::add_one});
  EXPECT_EQ(weight.tensors().format, QuantFormat::float_zero);
  const QuantizedWeight again(weight.tensors());
  EXPECT_EQ(again.scale_dtype(), DType::bf16);
  EXPECT_EQ(values_of(again), values_of(weight));
}

TEST(QuantFormats, FloatZerosAreRoundedToF16WithAWarning) {
  const QuantizedWeight weight({.format = QuantFormat::float_zero,
                                .qweight = view(Words{0}, {1, 1}),
                                .scales = view(Floats{7.501F, -1}, {1, 1, 2})});
  EXPECT_THAT(values_of(weight), Each(7.5));
  EXPECT_THAT(weight.warnings(), ElementsAre(HasSubstr("rounded to f16")));
}

TEST(QuantFormats, GroupIndicesMustNameGroups) {
  const Words unset(256, ~0U);
  QuantizedTensors tensors = sample(QuantFormat::compressed_tensors);
  const Floats expected = values_of(QuantizedWeight(tensors));
  tensors.g_idx = view(unset, {256});
  EXPECT_EQ(values_of(QuantizedWeight(tensors)), expected);

  tensors = sample(QuantFormat::gptq_v2);
  tensors.g_idx = view(unset, {256});
  EXPECT_TRUE(is_refused(tensors, "g_idx[0] is -1"));
  Words groups(256);
  groups[200] = 8;
  tensors.g_idx = view(groups, {256});
  EXPECT_TRUE(is_refused(tensors, "g_idx[200] is 8, but must be one of the 8 groups"));
  tensors.g_idx = view(groups, {255});
  EXPECT_TRUE(is_refused(tensors, "g_idx is [255], but k is 256"));
}

TEST(QuantFormats, NameOtherWidthsOfCode) {
  const Words words(8192);
  for (const int bits : {2, 3, 8}) {
    const std::string named = "codes of " + std::to_string(bits) + " bits";
    QuantizedTensors gptq = sample(QuantFormat::gptq, true);
    gptq.qweight = view(words, {8 * bits, 32});
    gptq.zeros = view(words, {8, bits});
    EXPECT_TRUE(is_refused(gptq, named));
    gptq.g_idx = std::nullopt;
    EXPECT_TRUE(is_refused(gptq, named));
    gptq.zeros = std::nullopt;
    EXPECT_TRUE(is_refused(gptq, named));
    QuantizedTensors awq = sample(QuantFormat::awq);
    awq.qweight = view(words, {256, bits});
    EXPECT_TRUE(is_refused(awq, named));
  }
}

TEST(QuantFormats, RefuseTensorsThatDisagree) {
  const auto changed = [](const auto& change, QuantFormat format = QuantFormat::gptq_v2) {
    QuantizedTensors tensors = sample(format);
    change(tensors);
    return tensors;
  };
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.scales.device = Device::cuda(); }),
                         "QuantizedWeight: scales is on cuda:0, but must be on cpu"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.qweight.dtype = DType::f32; }), "must be i32", ErrorKind::wrong_type));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.scales.dtype = DType::i32; }), "is i32", ErrorKind::wrong_type));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.qweight.data = nullptr; }), "its data is null"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.qweight.sizes[1] = 31; }), "is [32, 31], but must be [32, 32]"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.zeros->sizes[0] = 7; }), "zeros is [7, 4], but must be [8, 4]"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.scales.sizes = {1, 8, 32}; }), "must have 2 dimensions"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.group_size = 64; }), "has 8 groups, but 256 inputs"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.group_size = 0; }), "group_size is 0"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.k = -1; }), "k is -1"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.k = 255, t.group_size = 31; }), "255 inputs with a group_size"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.scales.sizes[2] = 1; }, QuantFormat::float_zero), "must end in 2"));
  EXPECT_TRUE(is_refused(changed([](auto& t) { t.zeros = t.qweight; }, QuantFormat::float_zero), "zeros is set"));

  const Words words(2);
  EXPECT_TRUE(is_refused({.qweight = view(words, {2, 1, 1}), .scales = view(Floats(3), {3, 1, 1})}, "batch of 2"));
}

TEST(QuantFormats, RefuseValuesThatAreNotFinite) {
  const auto refuses_pair = [](float zero, float scale, const std::string& words) {
    return is_refused({.format = QuantFormat::float_zero,
                       .qweight = view(Words(2), {2, 1}),
                       .scales = view(Floats{8, 1, zero, scale}, {2, 1, 2})},
                      words);
  };
  EXPECT_TRUE(refuses_pair(8, INFINITY, "the scale of output 1 in group 0 is inf"));
  EXPECT_TRUE(refuses_pair(NAN, 1, "the zero of output 1 in group 0 is nan"));
  EXPECT_TRUE(refuses_pair(70000, 1, "must be finite as f16"));
}

}  // namespace
}  // namespace tileweft::test
