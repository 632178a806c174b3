#include "tests/ptx/rules.hpp"

#include <gmock/gmock.h>

#include <fstream>

namespace tileweft::test {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

/// scripts/compile-kernel.sh leaves each PTX module in its object file, where a NUL ends it.
std::multimap<std::string, std::string> compiled_kernels() {
  std::multimap<std::string, std::string> kernels;
  std::ifstream objects(TILEWEFT_OBJECT_LIST);
  for (std::string path; std::getline(objects, path);) {
    std::ifstream object(path, std::ios::binary);
    for (std::string module; std::getline(object, module, '\0');) {
      if (module.find("\n.address_size 64\n") != std::string::npos) kernels.merge(kernels_in(module));
    }
  }
  return kernels;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

class Ptx : public testing::Test {
 protected:
  void SetUp() override {
    if (std::string_view(TILEWEFT_OBJECT_LIST).empty()) GTEST_SKIP() << "this build has no CUDA";
  }
};

TEST_F(Ptx, EveryKernelKeepsTheRules) {
  int across_ranks = 0;
  for (const auto& [name, kernel] : compiled_kernels()) {
    EXPECT_THAT(broken_rules(kernel), IsEmpty()) << name;
    across_ranks += kernel.find("ld.acquire.sys") == std::string::npos ? 0 : 1;
  }
  // Hopper has 8 gathering GEMMs and 12 scattering, and the portable tier 4 and 4. Each tier also has 2 communication
  // kernels, 9 decode kernels, 6 collectives, 3 all-reduces with a norm, the barrier and a message kernel.
  EXPECT_THAT(across_ranks, testing::AnyOf(42, 30, 42 + 30));
}

TEST_F(Ptx, ASpoiledKernelBreaksThem) {
  const auto kernels = compiled_kernels();
  const auto gather = std::ranges::find_if(kernels, [](const auto& each) {
    return each.first.find("Gather") != std::string::npos && each.second.find("wgmma") != std::string::npos;
  });
  ASSERT_NE(gather, kernels.end());
  const auto with = [&](const std::string& from, const std::string& to) {
    return broken_rules(replaced(gather->second, from, to));
  };
  EXPECT_THAT(with("st.release.sys", "st.release.gpu"), Contains(HasSubstr("system scope")));
  EXPECT_THAT(with("ld.acquire.sys", "ld.relaxed.gpu"), Contains(HasSubstr("system scope")));
  EXPECT_THAT(with("st.release.sys", "st.relaxed.sys"), Contains(HasSubstr("never released")));
  EXPECT_THAT(with("ld.acquire.sys", "ld.relaxed.sys"), Contains(HasSubstr("without an acquire")));
  EXPECT_THAT(with("fence.proxy.async.global", "fence.proxy.async.shared::cta"), Contains(HasSubstr("no proxy fence")));
  const std::string commit = "cp.async.bulk.commit_group;";
  const std::string signal = " st.release.sys.global.u64 [%rd1], %rd2;";
  EXPECT_THAT(with(commit, commit + "cp.async.bulk.wait_group.read 0;" + signal),
              Contains(HasSubstr("not have landed")));
  EXPECT_THAT(with(commit, commit + "cp.async.bulk.wait_group 0;" + signal), IsEmpty());
}

}  // namespace
}  // namespace tileweft::test
