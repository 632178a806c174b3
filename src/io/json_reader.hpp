#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/json.hpp"

namespace tileweft::detail {

/// Steps through a JSON text and keeps only what its caller takes. It stands in for the JSON library's parser, whose
/// time and memory on a hostile text of 100 MB cannot be bounded: one syntax error quotes all the whitespace before it,
/// at eight bytes for each. NaN and Infinity, which Python writes, are read as null.
class JsonReader {
 public:
  /// The limit of the safetensors format, used for every JSON file.
  static constexpr std::size_t max_bytes = 100'000'000;

  /// Errors start with `subject`. The text must outlive the reader.
  JsonReader(std::string_view text, std::string subject);

  /// Whether the next value starts with `first`, such as '{' for an object.
  [[nodiscard]] bool is_at(char first);

  // NOLINTBEGIN(misc-no-recursion): `open` limits the depth.
  /// Reads an object by calling `read(key)` at each of its values, which `read` must take or skip.
  template <class Read>
  void members(const Read& read) {
    for (bool more = open('{', '}'); more; more = next('}')) read(key());
  }

  /// Likewise for a list.
  template <class Read>
  void elements(const Read& read) {
    for (bool more = open('[', ']'); more; more = next(']')) read();
  }
  // NOLINTEND(misc-no-recursion)

  [[nodiscard]] std::string string();
  /// The next value if it is a whole number that is not negative, and otherwise -1.
  [[nodiscard]] std::int64_t count();
  /// A value that is not an object or a list.
  [[nodiscard]] Json scalar();
  void skip();
  /// Throws unless only whitespace is left.
  void finish();

  [[noreturn]] void refuse(std::string_view why) const;

 private:
  [[noreturn]] void expected(std::string_view what) const;
  bool take(char first);
  bool open(char first, char last);
  bool next(char last);
  std::string key();
  /// The characters of a number, or of a word such as true.
  std::string_view word();
  void append_escaped(std::string& text);
  void append_utf8(std::string& text);
  std::uint32_t code_unit();

  std::string_view text_;
  std::string_view rest_;
  std::string subject_;
  int depth_ = 0;
  std::int64_t values_ = 0;
};

}  // namespace tileweft::detail
