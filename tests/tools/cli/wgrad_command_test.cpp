#include <gmock/gmock.h>

#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

using testing::HasSubstr;

TILEWEFT_SUITE_ON_EACH_DEVICE(WgradCommand);

TEST_P(WgradCommand, PadsByHalfTheFilterAndReadsWhatItSaved) {
  const Scratch directory;
  const Outcome outcome =
      run(directory,
          "wgrad --n=2 --h=9 --w=8 --c=6 --k=4 --r=5 --s=1 --stride 2,1 --groups 2 --beta 2 --split-k-slices=99 "
          "--ref-check --perf-check --tag=first --save-workspace --iterations 1 --json" +
              on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  EXPECT_EQ(outcome.json()["dy"], (std::vector{2, 5, 8, 4}));
  EXPECT_EQ(outcome.json()["checked"], 4 * 5 * 3);
  EXPECT_EQ(outcome.json()["tag"], "first");

  const std::string saved = "wgrad-2x9x8x6-4x5x1x3-stride2x1.safetensors";
  const Outcome again =
      run(directory, "wgrad --stride 2,1 --groups 2 --beta 2 --split-k-slices 99 --iterations 0 --output out --input " +
                         saved + on(device()));
  ASSERT_EQ(again.status, 0) << again.error;
  const auto result = [&](const std::string& file) {
    return bytes_of(
        Array::copy_of(detail::SafetensorsFile(directory.path(file)).tensor("dw"), Device::cpu(), DType::bf16));
  };
  EXPECT_EQ(result("out"), result(saved));
}

TEST_P(WgradCommand, BenchmarkPrintsOnlyCsv) {
  const Outcome outcome = run({}, "wgrad --benchmark --n 0 --iterations 0 --tag 'a,\"b'" + on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  EXPECT_EQ(std::ranges::count(outcome.out, '\n'), 23);
  EXPECT_THAT(outcome.out, HasSubstr("verified\n\"a,\"\"b\",1,0,56,56,64,256,1,1,1,1,,,true\n"));
}

TEST(WgradCommandErrors, BadUsageIsNamed) {
  for (const auto& [flags, words] :
       std::map<std::string, std::string>{{"--h 2 --r 7 --padding 0", "more than the padded input"},
                                          {"--groups 5", "groups is 5"},
                                          {"--c 0", "--c is '0'"},
                                          {"--stride 1,2,3", "--stride is '2,3'"},
                                          {"--benchmark --k 8", "has its own layers"},
                                          {"--n 2000000000", "memory"}}) {
    const Outcome outcome = run({}, "wgrad --device cpu " + flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.error, HasSubstr(words));
  }
}

}  // namespace
}  // namespace tileweft::test
