#include "io/json_reader.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

/// Copying, comparing and printing a value all recurse.
constexpr int max_depth = 64;
/// A tensor takes about 8 in a header, and 1 in an index.
constexpr std::int64_t max_values = 5'000'000;

/// How many characters at the start of `text` pass `test`.
template <class Test>
std::size_t run_of(std::string_view text, const Test& test) {
  return std::ranges::find_if_not(text, test) - text.begin();
}

template <class Number, class... Base>
bool parse(std::string_view text, Number& number, Base... base) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc() && end == text.data() + text.size();
}

constexpr bool is_surrogate(std::uint32_t code) { return code >= 0xD800 && code < 0xE000; }
constexpr int utf8_length(std::uint32_t code) {
  return 1 + static_cast<int>(code >= 0x80) + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
}

}  // namespace

JsonReader::JsonReader(std::string_view text, std::string subject)
    : text_(text), rest_(text), subject_(std::move(subject)) {
  if (text.size() > max_bytes) {
    fail(ErrorKind::file, "{} has {} bytes, but may have at most {}", subject_, text.size(), max_bytes);
  }
  if (text.substr(0, 4).find('\0') != std::string_view::npos) {
    fail(ErrorKind::file, "{} is not UTF-8 text; if it is UTF-16, save it again as UTF-8", subject_);
  }
  if (rest_.starts_with("\xEF\xBB\xBF")) rest_.remove_prefix(3);
}

bool JsonReader::is_at(char first) {
  rest_.remove_prefix(run_of(rest_, [](char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }));
  return rest_.starts_with(first);
}

std::string JsonReader::string() {
  if (!take('"')) expected("a string in double quotes");
  std::string text;
  while (true) {
    const std::size_t plain =
        run_of(rest_, [](unsigned char c) { return c >= ' ' && c < 0x80 && c != '"' && c != '\\'; });
    if (plain > 0) text += rest_.substr(0, plain);
    rest_.remove_prefix(plain);
    if (rest_.empty() || static_cast<unsigned char>(rest_.front()) < ' ') expected("the end of the string");
    if (rest_.front() == '"') break;
    if (rest_.front() == '\\') {
      append_escaped(text);
    } else {
      append_utf8(text);
    }
  }
  rest_.remove_prefix(1);
  return text;
}

std::int64_t JsonReader::count() {
  if (is_at('{') || is_at('[') || is_at('"')) return skip(), -1;
  std::int64_t number = 0;
  return parse(word(), number) && number >= 0 ? number : -1;
}

Json JsonReader::scalar() {
  if (is_at('"')) return string();
  const std::string_view text = word();
  if (std::int64_t whole = 0; parse(text, whole)) return whole;
  if (text == "true" || text == "false") return text == "true";
  if (text == "null" || text == "NaN" || text == "Infinity" || text == "-Infinity") return nullptr;
  double number = 0;
  if (!parse(text, number)) expected("a number, a string in double quotes, true, false or null");
  return number;
}

void JsonReader::skip() {                                                       // NOLINT(misc-no-recursion)
  if (is_at('{')) return members([&](const std::string& /*key*/) { skip(); });  // NOLINT(misc-no-recursion)
  if (is_at('[')) return elements([&] { skip(); });                             // NOLINT(misc-no-recursion)
  std::ignore = scalar();
}

void JsonReader::finish() {
  if (is_at('\0') || !rest_.empty()) expected("nothing more");
}

void JsonReader::refuse(std::string_view why) const {
  fail(ErrorKind::file, "{} is not a JSON object: {}", subject_, why);
}

void JsonReader::expected(std::string_view what) const {
  const std::string_view before = text_.substr(0, text_.size() - rest_.size());
  refuse(fmt::format("parse error at line {}, column {}: expected {}{}", std::ranges::count(before, '\n') + 1,
                     before.size() - before.rfind('\n'), what, rest_.empty() ? ", but the text ends" : ""));
}

bool JsonReader::take(char first) {
  if (!is_at(first)) return false;
  rest_.remove_prefix(1);
  return true;
}

bool JsonReader::open(char first, char last) {
  if (!take(first)) expected({&first, 1});
  if (take(last)) return false;
  if (++depth_ > max_depth) refuse(fmt::format("values are nested more than {} deep", max_depth));
  return true;
}

bool JsonReader::next(char last) {
  if (++values_ > max_values) fail(ErrorKind::file, "{} has more than {} values", subject_, max_values);
  if (take(',')) return true;
  if (!take(last)) expected(fmt::format("a comma or {}", last));
  --depth_;
  return false;
}

std::string JsonReader::key() {
  std::string name = string();
  if (!take(':')) expected("a colon");
  return name;
}

std::string_view JsonReader::word() {
  const auto is_inside = [](char c) { return c > ' ' && c != ',' && c != ']' && c != '}'; };
  const std::string_view text = rest_.substr(0, run_of(rest_, is_inside));
  if (text.empty()) expected("a value");
  rest_.remove_prefix(text.size());
  return text;
}

std::uint32_t JsonReader::code_unit() {
  std::uint32_t unit = 0;
  if (rest_.size() < 6 || !rest_.starts_with("\\u") || !parse(rest_.substr(2, 4), unit, 16)) expected("a known escape");
  rest_.remove_prefix(6);
  return unit;
}

void JsonReader::append_escaped(std::string& text) {
  constexpr std::string_view letters = "\\\"/nbfrt";
  constexpr std::string_view meanings = "\\\"/\n\b\f\r\t";
  for (std::size_t place = 0; place < letters.size() && rest_.size() > 1; ++place) {
    if (rest_[1] != letters[place]) continue;
    text += meanings[place];
    return rest_.remove_prefix(2);
  }
  std::uint32_t code = code_unit();
  if (code >> 10 == 0xD800 >> 10 && rest_.starts_with("\\u")) {
    const std::string_view before = rest_;
    if (const std::uint32_t low = code_unit(); low >> 10 == 0xDC00 >> 10) {
      code = 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF);
    } else {
      rest_ = before;
    }
  }
  // Python writes a lone surrogate for each byte of a path that is not UTF-8.
  if (is_surrogate(code)) code = 0xFFFD;
  const int length = utf8_length(code);
  text += static_cast<char>(length == 1 ? code : 0xFF00U >> length | code >> 6 * (length - 1));
  for (int later = length - 2; later >= 0; --later) text += static_cast<char>(0x80 | (code >> 6 * later & 0x3F));
}

void JsonReader::append_utf8(std::string& text) {
  const auto first = static_cast<unsigned char>(rest_.front());
  const int length = std::countl_one(first);
  const std::string_view bytes = rest_.substr(0, length);
  std::uint32_t code = first & 0x7FU >> length;
  text += rest_.front();
  for (const char byte : bytes.substr(1)) {
    if ((byte & 0xC0) != 0x80) expected("UTF-8 text");
    code = code << 6 | (byte & 0x3F);
    text += byte;
  }
  if (length == 1 || std::ssize(bytes) != length || utf8_length(code) != length || is_surrogate(code) ||
      code > 0x10FFFF) {
    expected("UTF-8 text");
  }
  rest_.remove_prefix(length);
}

}  // namespace tileweft::detail
