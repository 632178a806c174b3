#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tileweft::detail {

/// One of the Python regular expressions by which configs choose layers. They come from downloaded files, and
/// std::regex can overflow the stack on one, or backtrack for ever. This follows all ways through the name at once.
class Pattern {
 public:
  static constexpr std::size_t max_name_bytes = 255;
  /// In an outline, these stand for any one byte and for a gap of any length.
  static constexpr char any_byte = '\1';
  static constexpr char any_bytes = '\2';

  /// Throws if `name` has more than `max_name_bytes`.
  static void require_short(std::string_view name);

  /// Throws on bad syntax, and on flags, look-behind and back-references.
  explicit Pattern(std::string text);

  /// Whether it matches at the start of `name`, as `re.match` asks. Throws if that is absurdly hard to tell.
  [[nodiscard]] bool matches(std::string_view name) const;

  /// A few texts of plain bytes and wildcards. Any name that the pattern matches starts as one of them does.
  [[nodiscard]] std::vector<std::string> outlines() const;

  struct Node {
    enum class Kind : std::uint8_t { byte, start, end, boundary, sequence, choice, repeat, ahead, not_ahead };
    Kind kind = Kind::sequence;
    char plain = any_byte;  ///< The only one of `bytes`, if it was written as itself.
    std::bitset<256> bytes = {};
    std::vector<Node> parts = {};
    int least = 0;  ///< Repeats.
    int most = 0;
  };

 private:
  std::string text_;
  Node root_;
};

}  // namespace tileweft::detail
