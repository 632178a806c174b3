#include <gmock/gmock.h>

#include "tests/support/attention_trial.hpp"
#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(DecodeCommand);

Array table_of(const std::vector<int>& pages) {
  return Array::copy_of({pages.data(), DType::i32, Device::cpu(), {2, 2}}, Device::cpu(), DType::i32);
}

std::map<std::string, Array> paged_inputs(const std::vector<int>& lengths, const std::vector<int>& pages) {
  return {{"q", random_array(DType::f16, {2, 3, 2, 16}, Values::normal, 1)},
          {"k", random_array(DType::f16, {3, 4, 1, 16}, Values::normal, 2)},
          {"v", random_array(DType::f16, {3, 4, 1, 8}, Values::normal, 3)},
          {"cache_seqlens", integers_on(Device::cpu(), lengths)},
          {"block_table", table_of(pages)}};
}

TEST_P(DecodeCommand, RunsOnOneRankOrMany) {
  for (const auto& [flags, ranks] :
       std::map<std::string, int>{{"", 1},
                                  {"--page-size 7 --ranks 3 --varlen", 3},
                                  {"--ranks 2 --processes --layout bhsd --window 40,0", 2}}) {
    const Outcome outcome = run({},
                                "decode --batch 2 --num-heads-kv 2 --seq-len-qo 2 --seq-len-kv 300 --is-causal "
                                "--sinks --iterations 1 --json " +
                                    flags + on(device()));
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    EXPECT_EQ(outcome.json()["ranks"], ranks);
    EXPECT_EQ(outcome.json()["checked"], ranks * 2 * 2 * 8 * 129);
  }
}

TEST_P(DecodeCommand, ReadsAPagedCacheAndWritesFiles) {
  const Scratch directory;
  const auto inputs = paged_inputs({6, 1}, {2, 0, 1, -1});
  write(directory, "in", inputs);
  for (const std::string ranks : {"1", "2"}) {
    const Outcome outcome =
        run(directory, "decode --input in --output out --iterations 0 --ranks " + ranks + on(device()));
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    const detail::SafetensorsFile file(directory.path("out"));
    EXPECT_EQ(file.tensor("lse").sizes, (Dims{2, 2, 3}));
    ASSERT_EQ(file.tensor("o").sizes, (Dims{2, 3, 2, 8}));
    const std::vector<float> o = values_of(Array::copy_of(file.tensor("o"), Device::cpu(), DType::f16));
    EXPECT_EQ(o.at(48), values_of(inputs.at("v")).at(32)) << "a lone key gives its value";
  }
}

TEST(DecodeCommandLine, RefusesBadInputInOneLine) {
  const Scratch directory;
  write(directory, "good", paged_inputs({6, 1}, {2, 0, 1, -1}));
  write(directory, "long", paged_inputs({9, 1}, {2, 0, 1, -1}));
  write(directory, "lost", paged_inputs({6, 1}, {2, 3, 1, -1}));
  for (const auto& [flags, words] : std::map<std::string, std::string>{
           {"--num-heads-q 32 --num-heads-kv 6 --seq-len-kv 9", "k has 6 heads, which must divide q's 32"},
           {"--page-size 0", "from 1 to"},
           {"--batch 2000000000 --seq-len-qo 2000000000", "limit"},
           {"--batch 1000 --seq-len-kv 2000000", "memory"},
           {"--input long", "cache_seqlens[0] is 9, but the cache holds 8"},
           {"--input lost", "block_table[0, 1] is 3"},
           {"--input k=good:k", "both k and v"},
           {"--input good --page-size 5", "disagree on page-size"},
           {"--input good --seq-len-kv 5", "--seq-len-kv and --varlen cannot"},
           {"--input good --input block_table=good:cache_seqlens", "must be [B, pages]"},
           {"--input good --input cache_seqlens=good:q", "must be I32"}}) {
    const Outcome outcome = run(directory, "decode --device cpu " + flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.error, testing::HasSubstr(words));
    EXPECT_EQ(std::ranges::count(outcome.error, '\n'), 1);
  }
}

}  // namespace
}  // namespace tileweft::test
