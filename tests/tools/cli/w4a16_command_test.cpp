#include <gmock/gmock.h>

#include "tests/support/devices.hpp"
#include "tests/tools/cli/run.hpp"

namespace tileweft::test {
namespace {

using testing::HasSubstr;

TILEWEFT_SUITE_ON_EACH_DEVICE(W4a16Command);

std::string checkpoint(const std::string& name) { return " --checkpoint '" TILEWEFT_FIXTURES "/" + name + "'"; }

TEST_P(W4a16Command, RunsARandomWeightWholeOrInShards) {
  for (const char* flags : {"--iterations 1", "--iterations 0 --ranks 3 --split rows --act-order --eps 0",
                            "--iterations 1 --num_ranks=2 --zeros Float"}) {
    const Outcome outcome = run(
        {}, fmt::format("w4a16 --m 5 --n 200 --k 300 --l 2 --beta 2 --group_size=64 --json {}{}", flags, on(device())));
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    EXPECT_EQ(outcome.json()["checked"], 2000);
    EXPECT_EQ(outcome.json()["groups"], 5);
  }
}

TEST_P(W4a16Command, ListsACheckpointAndRunsALayer) {
  const Outcome list = run({}, "w4a16 --json" + checkpoint("gptqmodel-act-order"));
  ASSERT_EQ(list.status, 0) << list.error;
  const nlohmann::json layer = list.json()["layers"].at(0);
  EXPECT_EQ(layer["act_order"], true);
  const std::string name = layer["name"];
  EXPECT_THAT(run({}, "w4a16" + checkpoint("gptqmodel-act-order")).out, HasSubstr(name));
  const Outcome outcome =
      run({}, "w4a16 --json --iterations 0 --layer " + name + checkpoint("gptqmodel-act-order") + on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  EXPECT_EQ(outcome.json()["n"], layer["n"]);
  EXPECT_EQ(outcome.json()["k"], layer["k"]);
}

TEST_P(W4a16Command, TakesTheFloatZeroLayoutAndWritesY) {
  const Scratch directory;
  const std::array<std::uint32_t, 2> qweight{0x86427531, 0xCDE0BA9F};
  const std::uint32_t zero_scale = 0x34004780;  // 7.5 and 0.25
  std::array<float, 16> x{1, 10};
  x[8] = 100;
  detail::write_safetensors(directory.path("in"), {{"qweight", {qweight.data(), DType::i32, {}, {1, 2}}},
                                                   {"zero_scale", {&zero_scale, DType::f16, {}, {1, 1, 2}}},
                                                   {"x", {x.data(), DType::f32, {}, {1, 16}}}});
  const Outcome outcome =
      run(directory, "w4a16 --input in --output out --dtype f16 --out-dtype f32 --iterations 0" + on(device()));
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  const detail::SafetensorsFile file(directory.path("out"));
  EXPECT_EQ(*static_cast<const float*>(file.tensor("y").data), (-6.5F - 55 + 750) / 4);
}

TEST(W4a16CommandErrors, BadUsageIsNamed) {
  const std::string awq = checkpoint("auto-round-awq");
  const std::string layer = awq + " --layer model.layers.0.mlp.down_proj";
  for (const auto& [flags, words] :
       std::map<std::string, std::string>{{"--layer a", "requires --checkpoint"},
                                          {"--checkpoint nowhere", "nowhere"},
                                          {awq + " --layer nothing", "nothing"},
                                          {layer + " --k 7", "disagree on k"},
                                          {layer + " --act-order", "for a random weight"},
                                          {layer + " --group-size 32", "--checkpoint gives the weight"},
                                          {"--group-size 0", "must be positive"},
                                          {"--split both", "columns, rows"},
                                          {"--n 2000000000 --k 2000000000", "memory"}}) {
    const Outcome outcome = run({}, "w4a16 --device cpu " + flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.error, HasSubstr(words));
  }
}

}  // namespace
}  // namespace tileweft::test
