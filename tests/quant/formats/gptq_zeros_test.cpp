#include "tests/support/checkpoint_trial.hpp"

namespace tileweft::test {
namespace {

constexpr std::array versions{QuantFormat::gptq, QuantFormat::gptq_v2};
constexpr PlainWeight::Spec large{.n = 128, .k = 512, .group_size = 64};
constexpr PlainWeight::Spec small{.n = 8, .k = 128, .group_size = 64};

QuantFormat other_than(QuantFormat version) { return versions[version == QuantFormat::gptq ? 1 : 0]; }

QuantizedTensors labelled(const PlainWeight& plain, QuantFormat stored, QuantFormat label) {
  QuantizedTensors tensors = plain.as(stored);
  tensors.format = label;
  tensors.gptq_zeros = GptqZeros::automatic;
  return tensors;
}

std::vector<float> read(const QuantizedTensors& tensors) { return values_of(QuantizedWeight(tensors)); }

TEST(GptqZeros, PlainEvidenceOverrulesALabel) {
  Dice dice(1);
  for (const bool symmetric : {false, true}) {
    PlainWeight::Spec spec = large;
    spec.symmetric = symmetric;
    spec.act_order = !symmetric;
    const PlainWeight plain = PlainWeight::trained(spec, dice);
    for (const QuantFormat stored : versions) {
      for (const QuantFormat label : versions) EXPECT_EQ(read(labelled(plain, stored, label)), plain.values());
    }
  }
}

TEST(GptqZeros, WeakEvidenceAgainstALabelAsksForAChoice) {
  Dice dice(2);
  const PlainWeight plain = PlainWeight::trained(small, dice);
  for (const QuantFormat stored : versions) {
    QuantizedTensors tensors = labelled(plain, stored, other_than(stored));
    EXPECT_TRUE(refuses([&] { read(tensors); }, "set gptq_zeros"));
    tensors.gptq_zeros = stored == QuantFormat::gptq ? GptqZeros::borrow : GptqZeros::as_stored;
    EXPECT_EQ(read(tensors), plain.values());
  }
}

TEST(GptqZeros, AMeanOfOneStepIsNotTakenForTheOtherVersion) {
  Dice dice(3);
  for (const QuantFormat version : versions) {
    const PlainWeight plain = PlainWeight::trained(large, dice, version == QuantFormat::gptq ? -1 : 1);
    EXPECT_EQ(read(labelled(plain, version, version)), plain.values());
  }
}

TEST(GptqZeros, RandomCodesKeepTheirLabel) {
  Dice dice(4);
  PlainWeight plain(large, dice);
  for (const QuantFormat version : versions) {
    for (const auto& [least, most] : {std::pair{1, 12}, {5, 8}, {6, 7}}) {
      // Under the other label, their mean would be 0.
      for (float& zero : plain.zeros)
        zero = static_cast<float>(dice.between(least, most) + (version == QuantFormat::gptq ? 2 : 0));
      EXPECT_EQ(read(labelled(plain, version, version)), plain.values()) << least;
    }
  }
  std::ranges::fill(plain.zeros, 7);
  EXPECT_TRUE(refuses([&] { read(labelled(plain, QuantFormat::gptq_v2, QuantFormat::gptq_v2)); }, "set gptq_zeros"));
}

TEST(GptqZeros, AWeightThatResemblesVersionOneIsWrittenSoThatItDoesNot) {
  Dice dice(5);
  const PlainWeight plain = PlainWeight::trained({.n = 11, .k = 131, .group_size = 64, .batches = 2}, dice, 1);
  QuantizedTensors tensors = labelled(plain, QuantFormat::gptq_v2, QuantFormat::gptq_v2);
  ASSERT_TRUE(refuses([&] { read(tensors); }, "look like version 1"));
  tensors.gptq_zeros = GptqZeros::as_stored;
  EXPECT_EQ(read(QuantizedWeight(tensors).tensors()), plain.values());
}

/// Gives some outputs of the weight a zero of 0, and returns its stored zeros as a writer that wraps would have them.
std::vector<std::uint32_t> wrapped_zeros(PlainWeight& plain, int outputs) {
  for (int output = 0; output < outputs; ++output) plain.zeros[output * 8 * plain.groups] = 0;
  const std::int64_t words = plain.spec.n / 8;
  std::vector<std::uint32_t> stored(plain.groups * words);
  for (std::int64_t cell = 0; cell < std::ssize(plain.zeros); ++cell) {
    const std::int64_t output = cell / plain.groups;
    stored[cell % plain.groups * words + output / 8] |= (static_cast<std::uint32_t>(plain.zeros[cell]) + 15) % 16
                                                        << output % 8 * 4;
  }
  return stored;
}

TEST(GptqZeros, TheCodesShowWhetherTheWriterBorrowedOrWrapped) {
  Dice dice(6);
  PlainWeight plain = PlainWeight::trained(large, dice);
  std::vector<std::uint32_t> zeros = wrapped_zeros(plain, 12);
  QuantizedTensors tensors = labelled(plain, QuantFormat::gptq, QuantFormat::gptq);
  EXPECT_EQ(read(tensors), plain.values());
  tensors.zeros = ConstTensor(zeros.data(), DType::i32, Device::cpu(), {8, 16});
  EXPECT_EQ(read(tensors), plain.values());
  std::fill_n(zeros.begin(), 12, ~0U);  // AutoGPTQ overwrites the rest of the word.
  EXPECT_TRUE(refuses([&] { read(tensors); }, "to add_one to match AutoGPTQ"));
}

TEST(GptqZeros, AConfigWithNoFormatLeavesItToTheWholeCheckpoint) {
  for (const QuantFormat version : versions) {
    CheckpointTrial trial(version);
    std::ranges::fill(trial.plain.codes, 12);  // This layer cannot tell.
    trial.tensors = layer_tensors("a.layer", trial.plain, version);
    trial.save();
    EXPECT_TRUE(trial.is_refused("has no checkpoint_format, and the codes do not show"));
    const GptqZeros choice = version == QuantFormat::gptq ? GptqZeros::borrow : GptqZeros::as_stored;
    EXPECT_EQ(values_of(trial.open({choice}).weight("a.layer")), trial.plain.values());

    trial.tensors.merge(layer_tensors("b", PlainWeight::trained({.n = 512, .k = 256}, trial.dice), version));
    trial.tensors["broken.qweight"] = trial.tensors["b.qweight"];
    trial.save();
    EXPECT_TRUE(trial.is_read());
  }
}

TEST(GptqZeros, APartIsReadAsTheWholeLayerWouldBe) {
  CheckpointTrial trial(QuantFormat::gptq_v2, {.n = 16, .k = 256});
  std::fill_n(trial.plain.zeros.begin(), 2, 7);  // The first output alone looks like symmetric version 1.
  trial.tensors = layer_tensors("a.layer", trial.plain, QuantFormat::gptq_v2);
  trial.save();
  EXPECT_EQ(values_of(trial.open().weight("a.layer", {.outputs = Range{0, 1}})), trial.plain.values({0, 1}, {0, 256}));
}

TEST(GptqZeros, ASymmetricCheckpointIsReadUnderEitherLabel) {
  for (const QuantFormat version : versions) {
    const CheckpointTrial trial(version, {.symmetric = true});
    for (const std::string more :
         {R"("format": "gptq", "sym": true)", R"("format": "gptq_v2", "sym": true)", R"("format": null)"}) {
      trial.configure(R"({"bits": 4, )" + more + "}");
      EXPECT_TRUE(trial.is_read()) << more;
    }
  }
}

TEST(GptqZeros, AToolThatIsNamedSettlesAStoredFifteen) {
  CheckpointTrial trial;
  trial.plain = PlainWeight(trial.plain.spec, trial.dice);
  trial.plain.zeros[0] = 0;
  trial.tensors = layer_tensors("a.layer", trial.plain, QuantFormat::gptq);
  trial.save();
  for (const auto& [meta, is_known] : {std::pair(R"({"quantizer": ["optimum:2", "gptqmodel:7.7.0"]})", true),
                                       {R"({"quantizer": "gptqmodel:1.0"})", true},
                                       {R"({"quantizer": ["auto_gptq:0.7", 3]})", false},
                                       {"7", false}}) {
    trial.configure(std::string(R"({"format": "gptq", "bits": 4, "group_size": 128, "meta": )") + meta + "}");
    EXPECT_TRUE(is_known ? trial.is_read() : trial.is_refused("stored as 15")) << meta;
  }
}

}  // namespace
}  // namespace tileweft::test
