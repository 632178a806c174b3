#include "comm/bootstrap/token.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace tileweft::detail::comm {
namespace {

TEST(SipHash, GivesThePublishedValues) {
  const auto of_first = [](int count) {
    std::vector<std::byte> bytes(count);
    for (int i = 0; i < count; ++i) bytes[i] = static_cast<std::byte>(i);
    return sip_hash({0x0706050403020100U, 0x0F0E0D0C0B0A0908U}, bytes);
  };
  EXPECT_EQ(of_first(0), 0x726FDB47DD0E0E31U);
  EXPECT_EQ(of_first(8), 0x93F5F5799A932462U);
  EXPECT_EQ(of_first(15), 0xA129CA6149BE45E5U);
}

TEST(Tokens, AdmitAGreetingOnlyForItsOwnJobChallengeAndRank) {
  const Token token("job");
  const Greeting greeting = token.greet(5, 1, 2);
  EXPECT_TRUE(Token("job").admits(greeting, 5));
  EXPECT_FALSE(Token("job ").admits(greeting, 5));
  EXPECT_FALSE(token.admits(greeting, 6));
  EXPECT_FALSE(token.admits({greeting.challenge, 0, 2, greeting.proof}, 5));
  EXPECT_NE(token.welcome(greeting), Token("other").welcome(greeting));
  EXPECT_NE(token.welcome(greeting), token.welcome(token.greet(5, 1, 2)));
}

}  // namespace
}  // namespace tileweft::detail::comm
