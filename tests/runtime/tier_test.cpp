#include "runtime/tier_choice.hpp"
#include "tests/support/errors.hpp"

namespace tileweft::test {
namespace {

using namespace detail;
using enum Tier;

TEST(Tiers, AGpuGetsTheBestThatWasBuilt) {
  const TierRules all{{sm70, sm80, sm90}};
  for (const int architecture : {70, 72, 75}) EXPECT_EQ(all.choose(architecture), sm70);
  for (const int architecture : {80, 86, 89, 100, 120}) EXPECT_EQ(all.choose(architecture), sm80);
  EXPECT_EQ(all.choose(90), sm90);
  EXPECT_EQ(all.choose(61), std::nullopt);
  EXPECT_EQ(TierRules{{sm80}}.choose(90), sm80);
  EXPECT_EQ((TierRules{{sm70, sm80, sm90}, sm70}.choose(90)), sm70);
}

TEST(Tiers, ARefusalNamesItsCause) {
  const auto says = [](const TierRules& rules, int architecture, Tier least, const std::string& words) {
    return refuses([&] { static_cast<void>(rules.require("gemm", Device::cuda(1), {"card", architecture}, least)); },
                   words, ErrorKind::unsupported);
  };
  const std::vector all{sm70, sm80, sm90};
  EXPECT_TRUE(says({all}, 75, sm80, "gemm: cuda:1 (card) is sm_75, but this needs Ampere or later (sm_80)"));
  EXPECT_TRUE(says({all}, 61, sm70, "this needs Volta or later"));
  EXPECT_TRUE(says({{sm90}}, 86, sm80, "no kernels for it; add it to CMAKE_CUDA_ARCHITECTURES"));
  EXPECT_TRUE(says({{sm70, sm90}}, 86, sm80, "no kernels for it"));
  EXPECT_TRUE(says({all, sm70}, 90, sm80, "TILEWEFT_ARCH is sm70, and this needs Ampere"));
  EXPECT_TRUE(says({all, sm90}, 89, sm80, "TILEWEFT_ARCH is sm90, which needs Hopper"));
  EXPECT_TRUE(says({{sm90}, sm80}, 90, sm80, "TILEWEFT_ARCH is sm80, which this build leaves out"));
}

TEST(Tiers, AreReadByName) {
  EXPECT_EQ(parse_tier(""), std::nullopt);
  EXPECT_EQ(parse_tier("sm80"), sm80);
  EXPECT_TRUE(refuses([] { parse_tier("sm_86"); }, "TILEWEFT_ARCH is \"sm_86\", but must be sm70, sm80 or sm90"));
}

}  // namespace
}  // namespace tileweft::test
