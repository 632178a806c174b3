#include "io/pattern.hpp"

#include <regex>

#include "io/pattern_list.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using detail::Pattern;

std::string random_pattern(Dice& dice, int depth) {  // NOLINT(misc-no-recursion)
  std::string text;
  for (int count = dice.between(1, 3); count > 0; --count) {
    if (depth > 0 && dice.between(0, 2) == 0) {
      const std::string opening = dice.pick({"(", "(?:", "(?!", "(?="});
      text += opening + random_pattern(dice, depth - 1) + ")";
      if (opening != "(") continue;
    } else {
      text += dice.pick({"a", "b", "1", ".", "\\.", "\\d", "\\W", "[a-b]", "[^a\\d]", "[.-]"});
    }
    text += dice.pick({"", "", "", "*", "+", "?", "*?", "{2}", "{1,2}", "{2,}"});
  }
  return text + (dice.between(0, 3) == 0 ? "|" + random_pattern(dice, 0) : dice.pick({"", "", "$"}));
}

TEST(Pattern, AgreesWithTheStandardLibrary) {
  Dice dice(1);
  int matched = 0;
  for (int round = 0; round < 400; ++round) {
    const std::string text = random_pattern(dice, 2);
    const Pattern pattern(text);
    const std::regex oracle(text);
    for (int trial = 0; trial < 10; ++trial) {
      std::string name;
      for (int count = dice.between(0, 6); count > 0; --count) name += dice.pick({'a', 'b', '1', '.'});
      const bool expected = std::regex_search(name, oracle, std::regex_constants::match_continuous);
      ASSERT_EQ(pattern.matches(name), expected) << text << " on " << name;
      matched += expected ? 1 : 0;
    }
  }
  EXPECT_GT(matched, 500);
  EXPECT_LT(matched, 3500);
}

TEST(PatternList, FindsWhatTryingEachPatternInTurnFinds) {
  Dice dice(2);
  int matched = 0;
  for (int round = 0; round < 100; ++round) {
    std::vector<std::string> texts(dice.between(1, 12));
    // An empty look-ahead makes a text long enough to be given several outlines.
    for (std::string& text : texts)
      text = dice.pick<std::string>({"", "(?=)(?=)(?=)(?=)(?=)(?=)(?=)(?=)(?=)(?=)(?=)(?=)"}) +
             dice.pick({"a", ".*b", "1.", "(a1|b)"}) + random_pattern(dice, 2);
    const detail::PatternList list(texts);
    for (int trial = 0; trial < 30; ++trial) {
      std::string name;
      for (int count = dice.between(0, 8); count > 0; --count) name += dice.pick({'a', 'b', '1', '.', '\1', '\2'});
      const auto first =
          std::ranges::find_if(texts, [&](const std::string& text) { return Pattern(text).matches(name); });
      ASSERT_EQ(list.first_match(name).value_or(texts.size()), first - texts.begin()) << name;
      matched += first == texts.end() ? 0 : 1;
    }
  }
  EXPECT_GT(matched, 500);
}

TEST(PatternList, DoesNotTryAPatternWhosePlainPartsDiffer) {
  const detail::PatternList list({R"((((a?){99}){99}){99}\.12\..*up)", ".*13"});
  EXPECT_EQ(list.first_match(std::string(200, 'a') + ".13.up"), 1);
  EXPECT_TRUE(
      refuses([&] { std::ignore = list.first_match(std::string(200, 'a') + ".12.up"); }, "too long", ErrorKind::file));
}

TEST(Pattern, KnowsTheEdgesOfNamesAndWords) {
  EXPECT_TRUE(Pattern(R"(^\bmodel\b.*\bgate\Z)").matches("model.mlp.gate"));
  EXPECT_FALSE(Pattern(R"(.*\bgate)").matches("model.shared_gate"));
  EXPECT_FALSE(Pattern(".+^a").matches("aa"));
  EXPECT_TRUE(Pattern("a*$").matches(std::string(255, 'a')));
}

TEST(Pattern, NeitherHangsNorOverflowsTheStack) {
  const std::string name(200, 'a');
  EXPECT_FALSE(Pattern("(a|aa)*(a*)*b").matches(name));
  EXPECT_FALSE(Pattern(std::string(100'000, 'a')).matches(name));
  EXPECT_TRUE(
      refuses([&] { std::ignore = Pattern("(((a?){99}){99}){99}").matches(name); }, "too long", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { std::ignore = Pattern("a").matches(name + name); }, "255 bytes", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { Pattern(std::string(100'000, '(')); }, "nested too deeply", ErrorKind::file));
}

TEST(Pattern, RefusesWhatItCannotRead) {
  for (const char* text : {"(", ")", "[a", "[b-a]", "*", "a**", "a{2,1}", "a{", "\\", "(a)\\1", "(?i)a", "(?<=a)"}) {
    EXPECT_TRUE(refuses([&] { const Pattern pattern(text); }, "cannot read the pattern", ErrorKind::file)) << text;
  }
}

}  // namespace
}  // namespace tileweft::test
