#include "io/safetensors.hpp"

#include "runtime/numbers.hpp"
#include "tests/support/checkpoint_files.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using detail::SafetensorsFile;

testing::AssertionResult is_refused(const std::string& bytes, const std::string& words) {
  const Scratch scratch;
  scratch.write("x", bytes);
  return refuses([&] { const SafetensorsFile file(scratch.path("x")); }, words, ErrorKind::file);
}

const std::string sample = file_of(
    R"({"__metadata__":{"format":"pt"},"w":{"dtype":"F16","shape":[1,2],"data_offsets":[1,5]},)"
    R"("mask":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]},"none":{"dtype":"F32","shape":[0,3],"data_offsets":[5,5]}})",
    std::string("\1\0\x3C\0\xC0", 5));

TEST(Safetensors, ReadsTensorsBesideOnesOfOtherTypes) {
  const Scratch scratch;
  scratch.write("x", sample);
  const SafetensorsFile file(scratch.path("x"));
  EXPECT_EQ(values_of(Array::copy_of(file.tensor("w"), Device::cpu(), DType::f16)), (std::vector<float>{1, -2}));
  EXPECT_EQ(file.tensor("none").sizes, (Dims{0, 3}));
  EXPECT_TRUE(refuses([&] { static_cast<void>(file.tensor("mask")); }, "BOOL", ErrorKind::wrong_type));
  EXPECT_TRUE(refuses([&] { static_cast<void>(file.tensor("v")); }, R"(it has "mask", "none", "w")", ErrorKind::file));
}

TEST(Safetensors, ReadsBackWhatItWrites) {
  const Scratch scratch;
  const std::map<std::string, Array> arrays{{"a", random_array(DType::bf16, {3, 5}, Values::normal, 1)},
                                            {"b", random_array(DType::f32, {2, 1, 7}, Values::normal, 2)}};
  scratch.write("x", "to be replaced");
  detail::write_safetensors(scratch.path("x"), {{"a", arrays.at("a").view()}, {"b", arrays.at("b").view()}});
  const SafetensorsFile file(scratch.path("x"));
  for (const auto& [name, array] : arrays) {
    const ConstTensor read = file.tensor(name);
    EXPECT_EQ(read.sizes, array.view().sizes);
    EXPECT_EQ(bytes_of(Array::copy_of(read, Device::cpu(), read.dtype)), bytes_of(array));
  }
  EXPECT_EQ(scratch.file_count(), 1);
}

TEST(Safetensors, RefusesEveryTruncation) {
  for (std::size_t size = 0; size < sample.size(); ++size) EXPECT_TRUE(is_refused(sample.substr(0, size), "truncated"));
}

TEST(Safetensors, NamesWhatIsInconsistent) {
  const auto with = [](const std::string& entry) { return file_of(R"({"w":{)" + entry + "}}", "1234"); };
  EXPECT_TRUE(
      is_refused(with(R"("dtype":"F16","shape":[3],"data_offsets":[0,4])"), "takes 6 bytes, but its offsets span 4"));
  EXPECT_TRUE(
      is_refused(with(R"("dtype":"F16","shape":[4611686018427387905,2],"data_offsets":[0,4])"), "offsets span 4"));
  EXPECT_TRUE(is_refused(with(R"("dtype":"F16","shape":[-2],"data_offsets":[0,4])"), "whole numbers as its shape"));
  EXPECT_TRUE(is_refused(with(R"("dtype":"F16","shape":[2],"data_offsets":[4,0])"), "not a start and an end"));
  EXPECT_TRUE(is_refused(with(R"("dtype":"F16","shape":[1],"data_offsets":[2,4])"), "starts at byte 2"));
  EXPECT_TRUE(is_refused(with(R"("dtype":"F16","shape":[1],"data_offsets":[0,2])"), "2 bytes follow"));
  EXPECT_TRUE(is_refused(with(R"("shape":[2],"data_offsets":[0,4])"), "has no dtype"));
  EXPECT_TRUE(is_refused(file_of(R"({"w":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},"w":{}})", ""),
                         R"(the key "w" appears twice)"));
  EXPECT_TRUE(is_refused(with(R"("shape":[2],"shape":[2])"), "has its shape twice"));
  EXPECT_TRUE(is_refused(file_of("{\"caf\xE9\":{}}", ""), "expected UTF-8 text"));
  EXPECT_TRUE(is_refused(file_of("{\"w\":" + std::string(1'000'000, '['), ""), "nested more than 64 deep"));
  EXPECT_TRUE(is_refused(file_of("[1]", ""), "not a JSON object"));
  EXPECT_TRUE(is_refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"));
  EXPECT_TRUE(is_refused("PK\3\4 and the rest", "zip archive"));
}

TEST(Safetensors, RefusesAnOutsizedHeaderWithoutHoldingIt) {
  const auto repeated = [](const std::string& piece, int count) {
    std::string text;
    for (; count > 0; --count) text += piece;
    return text;
  };
  EXPECT_TRUE(is_refused(file_of(R"({"w":{"shape":[)" + repeated("1,", 65), ""), "more than 64 numbers as its shape"));
  EXPECT_TRUE(is_refused(file_of("{\"" + repeated("w", 5000) + "\":", ""), "has more than 4096 bytes"));
  EXPECT_TRUE(is_refused(file_of(R"({"__metadata__":[)" + repeated("{},", 5'000'001), ""), "more than 5000000 values"));
}

TEST(Safetensors, ReadsOrRefusesAnyDamagedByte) {
  const Scratch scratch;
  Dice dice(3);
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    std::string bytes = sample;
    bytes[dice.between(0, static_cast<int>(sample.size()) - 1)] = dice.pick({'0', '9', '-', '"', ',', '\0', '\xFF'});
    scratch.write("x", bytes);
    try {
      const SafetensorsFile file(scratch.path("x"));
      EXPECT_EQ(file.tensor("w").sizes, (Dims{1, 2}));
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace tileweft::test
