#include <gmock/gmock.h>

#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(MoeCommand);

TEST_P(MoeCommand, VerifiesEachKindOfWeights) {
  for (const auto& [flags, weights] :
       {std::pair{"--dtype f16", "f16"}, {"--group-size 32 --skew 2", "int4"}, {"--mxfp4 --gpt-oss", "mxfp4"}}) {
    const Outcome outcome = run({}, std::string("moe --tokens 9 --hidden 64 --intermediate 40 --experts 5 --top-k 3 ") +
                                        "--iterations 1 --json " + flags + on(device()));
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    EXPECT_EQ(outcome.json()["weights"], weights);
    EXPECT_EQ(outcome.json()["checked"], 9 * 64);
  }
}

TEST_P(MoeCommand, NamesBadFlags) {
  for (const auto& [flags, message] : {std::pair{"--experts 4 --top-k 5", "--top-k is 5, but there are 4 experts"},
                                       {"--mxfp4 --group-size 32", "excludes"},
                                       {"--hidden 1048576 --intermediate 1048576", "memory"}}) {
    const Outcome outcome = run({}, std::string("moe ") + flags + on(device()));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.error, testing::HasSubstr(message));
  }
}

}  // namespace
}  // namespace tileweft::test
