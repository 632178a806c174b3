#include <gmock/gmock.h>

#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

using testing::HasSubstr;

TILEWEFT_SUITE_ON_EACH_DEVICE(Command);

Array integers(DType dtype, const Dims& sizes) { return random_array(dtype, sizes, Values::integers, sizes[0]); }

TEST_P(Command, VerifiesAndTimesAGemm) {
  const Outcome outcome = run({},
                              "gemm --m=200 --n 136 --k 72 --l 2 --dtype FP16 --out_dtype float32 --alpha 2 --beta -1 "
                              "--layout-b column --activation GELU --warmup_iterations 0 --iterations 1 --json" +
                                  on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  const nlohmann::json json = outcome.json();
  EXPECT_THAT(json["kernel"].get<std::string>(), HasSubstr(device().is_cuda() ? "gemm_sm" : "gemm_cpu"));
  EXPECT_EQ(json["checked"], 2 * 200 * 136);
  EXPECT_EQ(json["out_dtype"], "f32");
  EXPECT_EQ(json["activation"], "gelu");
  EXPECT_NEAR(json["tflops"].get<double>() * json["time_ms"].get<double>() * 1e9, 2 * 2 * 200 * 136 * 72, 1);
}

TEST_P(Command, ShardsFilesAndReassemblesTheResult) {
  const Scratch directory;
  const GemmData data({.m = 37, .n = 29, .k = 50, .beta = 1},
                      {integers(DType::bf16, {37, 50}), integers(DType::bf16, {29, 50}), integers(DType::f32, {37, 29}),
                       integers(DType::f16, {29})});
  gemm(data.a.view(), data.b.view(), data.d.view(), {.beta = 1, .c = view_of(data.c), .bias = view_of(data.bias)});
  write(directory, "in", {{"a", data.a}, {"c", data.c.value_or(Array())}, {"bias", data.bias.value_or(Array())}});
  write(directory, "my:model", {{"layer.0:weight", data.b}});
  for (const char* schedule : {"all-gather-a", "all_gather_b", "reduce-scatter-a", "Reduce-Scatter-B"}) {
    const Outcome outcome = run(directory,
                                "dist-gemm --num_ranks 3 --validate --input in --input b=my:model:layer.0:weight "
                                "--eps 0 --iterations 0 --output out --schedule " +
                                    (schedule + on(device())));
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    EXPECT_THAT(outcome.out, HasSubstr("all 1073 outputs match"));
    const detail::SafetensorsFile file(directory.path("out"));
    EXPECT_EQ(values_of(Array::copy_of(file.tensor("d"), Device::cpu(), DType::bf16)), values_of(data.d));
    std::filesystem::remove(directory.path("out"));
  }
}

TEST_P(Command, ReportsTheLocalShapeAndSpeedOfEachRank) {
  const Outcome outcome =
      run({}, "dist-gemm --ranks 4 --schedule reduce-scatter-a --m 600 --n 500 --k 402 --iterations 1 --json" +
                  on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  const nlohmann::json json = outcome.json();
  EXPECT_EQ(json["local_k"], 101);
  EXPECT_DOUBLE_EQ(json["tflops_per_rank"].get<double>() * 4, json["tflops"].get<double>());
}

TEST(CommandLine, ListsDevicesAndKernels) {
  const Outcome outcome = run({}, "info --json");
  const auto is_the_librarys = [](const auto& entry) { return !entry.first.starts_with("hold_sms"); };
  EXPECT_EQ(outcome.json()["kernels"].size(), std::ranges::count_if(detail::all_kernels(), is_the_librarys));
  EXPECT_EQ(outcome.json()["gpus"].size(), detail::driver::gpu_count());
  const nlohmann::json portable = outcome.json()["tiers"][1];
  EXPECT_EQ(portable["name"], "sm80");
  EXPECT_EQ(portable["built"], detail::all_kernels().contains("gemm_sm80_128x256_bf16_k_k"));
  EXPECT_THAT(run({}, "dist-gemm --help").out, HasSubstr("--schedule"));
}

TEST(CommandLine, ExitsWithOneOnAMismatchAndWritesNothing) {
  const Scratch directory;
  const Outcome outcome =
      run(directory, "gemm --device cpu --m 64 --n 64 --k 999 --out-dtype f32 --eps 1e-12 --iterations 0 --output out");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.error, HasSubstr("the result is wrong"));
  EXPECT_EQ(directory.file_count(), 0);
}

TEST(CommandLine, KeepsTheOldOutputIfTheNewCannotBeWritten) {
  const Scratch directory;
  directory.write("out", "old");
  const Outcome outcome =
      run(directory, "gemm --device cpu --m 200 --n 200 --k 8 --iterations 0 --output out", "ulimit -f 8;");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.error, HasSubstr("cannot write out: File too large"));
  EXPECT_EQ(directory.read("out"), "old");
  EXPECT_EQ(directory.file_count(), 1);
}

TEST(CommandLine, RefusesBadInputInOneLine) {
  const Scratch directory;
  write(directory, "shapes", {{"a", integers(DType::f16, {4, 8})}, {"b", integers(DType::f16, {4, 9})}});
  write(directory, "types", {{"a", integers(DType::f16, {4, 8})}, {"b", integers(DType::bf16, {4, 8})}});
  write(directory, "model", {{"w", integers(DType::f32, {4, 8})}});
  directory.write("short", directory.read("model").substr(0, 100));
  const std::vector<std::pair<std::string, std::string>> cases{
      {"--frobnicate", "--frobnicate"},
      {"--schedule ring", "--schedule is 'ring', but must be one of all-gather-a,"},
      {"--m -1", "--m is '-1'"},
      {"--m 99999999999999999999", "--m is"},
      {"--alpha nan", "--alpha is 'nan'"},
      {"--ranks 0", "--ranks is '0'"},
      {"--dtype i32", "--dtype is 'i32', but must be one of"},
      {"--device tpu", "--device is 'tpu'"},
      {"--device cuda:99", "cuda:99"},
      {"--m 2000000000 --n 2000000000", "too little memory"},
      {"--input shapes", "a is [4, 8] and b is [4, 9], which disagree on k"},
      {"--input types", "a is f16 and b is bf16"},
      {"--input types --dtype f16 --m 5", "--m is 5 and a is [4, 8]"},
      {"--input model", R"(model has none of a, b, c, bias, but "w")"},
      {"--input b=model:w --dtype i8", "b is f32, and nothing here quantises it"},
      {"--input b=model:v", R"(no tensor "v")"},
      {"--input x=model:w", "'x' is not one of"},
      {"--input b=short:w", "truncated"},
      {"--input missing", "cannot read missing: No such file"},
      {"--output nowhere/out", "cannot write nowhere/out"},
      {"--output .", "not a regular file"}};
  for (const auto& [arguments, words] : cases) {
    const Outcome outcome = run(directory, "dist-gemm --device cpu --output out " + arguments);
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_THAT(outcome.error, HasSubstr(words));
    EXPECT_EQ(std::ranges::count(outcome.error, '\n'), 1) << outcome.error;
  }
  EXPECT_THAT(run(directory, "dist-gemm --device cpu --m 8", "TILEWEFT_TIMEOUT=soon").error,
              HasSubstr("TILEWEFT_TIMEOUT is 'soon'"));
  EXPECT_EQ(directory.file_count(), 4);
}

}  // namespace
}  // namespace tileweft::test
