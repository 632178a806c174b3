#include <gmock/gmock.h>

#include <set>

#include "tests/support/attention_trial.hpp"
#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

TILEWEFT_SUITE_ON_EACH_DEVICE(AttentionCommand);

TEST_P(AttentionCommand, TakesTheRunnersFlagsAndDefaults) {
  const Outcome outcome = run({},
                              "attention --batch=2 --num_heads_q=3 --seq_len_qo=70 --head_size_vo=72 --is_causal "
                              "--scheduler=Individual --out-dtype f32 --layout bhsd --iterations 1 --json" +
                                  on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  const nlohmann::json json = outcome.json();
  EXPECT_EQ(json["num_heads_kv"], 3);
  EXPECT_EQ(json["seq_len_kv"], 70);
  EXPECT_EQ(json["head_size_qk"], 72);
  EXPECT_EQ(json["scheduler"], "individual");
  EXPECT_EQ(json["checked"], 2 * 3 * 70 * 73);
  EXPECT_NEAR(json["tflops"].get<double>() * json["time_ms"].get<double>() * 1e9, 2 * 3 * 70 * 71 * 144, 1);
}

TEST_P(AttentionCommand, VariesTheLengths) {
  const Outcome outcome =
      run({},
          "attention --varlen --batch 6 --num-heads-q 4 --num-heads-kv 2 --seq-len-qo 40 --seq-len-kv 90 --layout bhsd "
          "--window -1,7 --softcap 30 --sinks --scale -0.1 --anchor top_left --iterations 0 --json" +
              on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  for (const char* side : {"seq_len_qo", "seq_len_kv"}) EXPECT_GT(outcome.json()[side].get<std::set<int>>().size(), 3);
}

TEST_P(AttentionCommand, ReadsAndWritesFiles) {
  const Scratch directory;
  const Array q = random_array(DType::f16, {9, 2, 16}, Values::normal, 1);
  const Array v = random_array(DType::f16, {9, 1, 8}, Values::normal, 2);
  write(directory, "in", {{"q", q}, {"v", v}, {"cu_seqlens_q", integers_on(Device::cpu(), {0, 1, 9})}});
  const Outcome outcome = run(directory, "attention --input in --output out --iterations 0" + on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  const detail::SafetensorsFile file(directory.path("out"));
  EXPECT_EQ(file.tensor("lse").sizes, (Dims{2, 9}));
  const std::vector<float> o = values_of(Array::copy_of(file.tensor("o"), Device::cpu(), DType::f16));
  EXPECT_EQ(o.at(8), values_of(v).at(0)) << "a lone key gives its value";
}

TEST(AttentionCommandLine, RefusesBadInputInOneLine) {
  const Scratch directory;
  const Array q = random_array(DType::f16, {9, 2, 16}, Values::normal, 1);
  write(directory, "falls", {{"q", q}, {"cu_seqlens_q", integers_on(Device::cpu(), {0, 5, 4})}});
  write(directory, "overruns", {{"q", q}, {"cu_seqlens_q", integers_on(Device::cpu(), {0, 10})}});
  write(directory, "floats", {{"q", q}, {"cu_seqlens_q", q}});
  for (const auto& [flags, words] : std::map<std::string, std::string>{
           {"--num-heads-q 32 --num-heads-kv 6", "k has 6 heads, which must divide q's 32"},
           {"--scheduler fastest", "auto, individual, persistent"},
           {"--head-size-vo 257", "from 0 to 256"},
           {"--window 5", "LEFT,RIGHT"},
           {"--window 5,-2", "'-2'"},
           {"--batch 2000000000 --seq-len-qo 2000000000", "memory"},
           {"--varlen --batch 2000000000", "limit"},
           {"--input falls", "must not decrease"},
           {"--input overruns", "only 9 tokens"},
           {"--input floats", "must be I32"},
           {"--input q=falls:q", "[B, S, H, D]"},
           {"--input q=falls:cu_seqlens_q", "must be F16"},
           {"--input falls --num-heads-q 3", "disagree"}}) {
    const Outcome outcome = run(directory, "attention --device cpu " + flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.error, testing::HasSubstr(words));
    EXPECT_EQ(std::ranges::count(outcome.error, '\n'), 1);
  }
}

}  // namespace
}  // namespace tileweft::test
