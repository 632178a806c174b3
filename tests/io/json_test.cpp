#include "io/json.hpp"

#include "tests/support/errors.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using detail::Json;

Json read(const std::string& text) {
  const Scratch scratch;
  scratch.write("x", text);
  return detail::read_object(scratch.path("x"));
}

testing::AssertionResult text_is_refused(const std::string& text, const std::string& words) {
  return refuses([&] { read(text); }, words, ErrorKind::file);
}

const std::string sample_text =
    R"({"z": [1, -2, 3.5e-1, true, false, null, [], {}], "a": {"\"\\\/\b\f\n\r\t": "\u0041\u00e9\u20ac\ud83d\ude00"}, )"
    "\"\xC3\xA9\xE2\x82\xAC\xF0\x9F\x98\x80\": \"\"}";

TEST(Json, AgreesWithTheLibraryOnAnyDamage) {
  ASSERT_EQ(read(sample_text), Json::parse(sample_text));
  Dice dice(1);
  int valid = 0;
  for (int round = 0; round < 600; ++round) {
    std::string text = sample_text;
    text[dice.between(0, static_cast<int>(text.size()) - 1)] =
        dice.pick({' ', '"', ',', '\\', '}', '[', 'x', '\n', '\x80', '\xC0', '\xED', '\xFF'});
    if (Json::accept(text)) {
      ASSERT_EQ(read(text), Json::parse(text)) << text;
      ++valid;
    } else if (text.find("\\ud83d\\ude00") != std::string::npos && text.find("3.5") != std::string::npos) {
      // Ours also takes a lone surrogate, and a number such as .5.
      ASSERT_TRUE(text_is_refused(text, "is not a JSON object")) << text;
    }
  }
  EXPECT_GT(valid, 10);
  for (std::size_t size = 0; size < sample_text.size(); ++size)
    EXPECT_TRUE(text_is_refused(sample_text.substr(0, size), "line 1"));
}

TEST(Json, ReadsWhatOnlyPythonWrites) {
  EXPECT_EQ(read(R"({"a": [NaN, -Infinity], "b": "\udce8\ud800\u0041"})"),
            Json::parse(R"({"a": [null, null], "b": "\ufffd\ufffdA"})"));
}

TEST(Json, RefusesMoreValuesThanItsSizeAllows) {
  std::string text = R"({"a": [)";
  for (int count = 0; count < 60'000; ++count) text += "{},";
  text += "{}]}";
  EXPECT_TRUE(text_is_refused(text, "has more than 50000 values"));
  EXPECT_EQ(read(text + std::string(1'000'000, ' '))["a"].size(), 60'001);
}

TEST(Json, QuotesOnlyTheStartOfALongValue) {
  EXPECT_EQ(detail::quote_value(Json::parse(R"({"a": [1, "\n"], "b": {}})")), R"({"a":[1,"\n"],"b":{}})");
  EXPECT_EQ(detail::quote_value(std::vector(1000, std::string(1000, 'a'))).size(), 303);
}

}  // namespace
}  // namespace tileweft::test
