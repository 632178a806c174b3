#include "io/pattern.hpp"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <utility>

#include "io/json.hpp"
#include "runtime/fail.hpp"

// NOLINTBEGIN(misc-no-recursion): groups nest at most `max_group_depth` deep.

namespace tileweft::detail {
namespace {

using Node = Pattern::Node;
using Kind = Node::Kind;
using Bytes = std::bitset<256>;
/// Places in a name, from before its first byte to after its last.
using Places = std::bitset<Pattern::max_name_bytes + 1>;

constexpr int max_group_depth = 32;
/// More repeats than any name has room for.
constexpr int unlimited = Pattern::max_name_bytes + 1;
/// A real pattern takes a few steps for each of its bytes.
constexpr int max_steps = 100'000;

Bytes between(unsigned char first, unsigned char last) { return ~Bytes() >> (255 - last + first) << first; }
Bytes only(char byte) { return Bytes().set(static_cast<unsigned char>(byte)); }
Bytes word_bytes() { return between('0', '9') | between('a', 'z') | between('A', 'Z') | only('_'); }

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Node parse() {
    Node root = choice(0);
    if (!rest_.empty()) refuse("a ) closes nothing");
    return root;
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const {
    fail(ErrorKind::file, "cannot read the pattern {}: {}", quote(text_), why);
  }

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  char next() {
    if (rest_.empty()) refuse("it ends too soon");
    const char byte = rest_.front();
    rest_.remove_prefix(1);
    return byte;
  }

  Node choice(int depth) {
    if (depth > max_group_depth) refuse("its groups are nested too deeply");
    Node result{.kind = Kind::choice};
    do {
      Node& sequence = result.parts.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') {
        sequence.parts.push_back(repeated(atom(depth)));
      }
    } while (take("|"));
    return result;
  }

  Node atom(int depth) {
    if (take("(")) return group(depth);
    if (take("[")) return {.kind = Kind::byte, .bytes = set()};
    if (take("^") || take("\\A")) return {.kind = Kind::start};
    if (take("$") || take("\\Z")) return {.kind = Kind::end};
    if (take("\\b")) return {.kind = Kind::boundary};
    if (take(".")) return {.kind = Kind::byte, .bytes = ~Bytes()};
    if (take("*") || take("+") || take("?") || take("{")) refuse("a repeat has nothing to repeat");
    const Bytes bytes = literal();
    const char last = *(rest_.data() - 1);
    const bool is_plain = bytes == only(last) && last != Pattern::any_bytes;
    return {.kind = Kind::byte, .plain = is_plain ? last : Pattern::any_byte, .bytes = bytes};
  }

  Node group(int depth) {
    Node result;
    if (take("?=")) {
      result.kind = Kind::ahead;
    } else if (take("?!")) {
      result.kind = Kind::not_ahead;
    } else if (!take("?:") && take("?")) {
      refuse("of the groups that start with (? only (?: (?= and (?! are supported");
    }
    result.parts.push_back(choice(depth + 1));
    if (!take(")")) refuse("a ( is not closed");
    return result;
  }

  Bytes literal() {
    if (!take("\\")) return only(next());
    const char byte = next();
    if (byte == 'd' || byte == 'D') return byte == 'd' ? between('0', '9') : ~between('0', '9');
    if (byte == 'w' || byte == 'W') return byte == 'w' ? word_bytes() : ~word_bytes();
    if (byte == 's' || byte == 'S') return byte == 's' ? only(' ') : ~only(' ');
    if (byte != '_' && (word_bytes() & only(byte)).any()) refuse(fmt::format("\\{} is not supported", byte));
    return only(byte);
  }

  Bytes set() {
    const bool negated = take("^");
    Bytes bytes;
    do {
      if (rest_.size() > 2 && rest_[0] != '\\' && rest_[1] == '-' && rest_[2] != ']') {
        const auto [first, last] = std::pair<unsigned char, unsigned char>(rest_[0], rest_[2]);
        if (first > last || last == '\\') refuse("a range must rise from one plain character to another");
        bytes |= between(first, last);
        rest_.remove_prefix(3);
      } else {
        bytes |= literal();
      }
    } while (!take("]"));
    return negated ? ~bytes : bytes;
  }

  int count(int otherwise) {
    auto value = static_cast<unsigned>(otherwise);
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error == std::errc::result_out_of_range) refuse("a count is too large");
    rest_.remove_prefix(end - rest_.data());
    return static_cast<int>(std::min<unsigned>(value, unlimited));
  }

  Node repeated(Node part) {
    Node result{.kind = Kind::repeat, .most = unlimited};
    if (take("+")) {
      result.least = 1;
    } else if (take("?")) {
      result.most = 1;
    } else if (take("{")) {
      result.least = count(0);
      result.most = take(",") ? count(unlimited) : result.least;
      if (!take("}") || result.most < result.least) refuse("a count must be {n} or {least,most}");
    } else if (!take("*")) {
      return part;
    }
    take("?");  // A lazy repeat changes which match is found, but not whether there is one.
    result.parts.push_back(std::move(part));
    return result;
  }

  std::string_view text_;
  std::string_view rest_;
};

class Matcher {
 public:
  explicit Matcher(std::string_view name) : name_(name) {}

  [[nodiscard]] bool gave_up() const { return steps_ > max_steps; }

  /// Where a match of `node` can end if it starts at one of `starts`.
  Places ends(const Node& node, Places starts) {
    if (starts.none() || ++steps_ > max_steps) return {};
    switch (node.kind) {
      case Kind::byte:
        return those(starts, [&](std::size_t place) { return is_at(node.bytes, place); }) << 1;
      case Kind::start:
        return starts & Places(1);
      case Kind::end:
        return starts & Places(1) << name_.size();
      case Kind::boundary:
        return those(starts,
                     [&, word = word_bytes()](std::size_t at) { return is_at(word, at - 1) != is_at(word, at); });
      case Kind::sequence:
        for (auto part = node.parts.begin(); part != node.parts.end() && starts.any(); ++part) {
          starts = ends(*part, starts);
        }
        return starts;
      case Kind::choice: {
        Places all;
        for (const Node& part : node.parts) all |= ends(part, starts);
        return all;
      }
      case Kind::repeat:
        return repeat(node, starts);
      default:
        return those(starts, [&](std::size_t place) {
          return ends(node.parts[0], Places(1) << place).any() == (node.kind == Kind::ahead);
        });
    }
  }

 private:
  [[nodiscard]] bool is_at(const Bytes& bytes, std::size_t place) const {
    return place < name_.size() && bytes[static_cast<unsigned char>(name_[place])];
  }

  template <class Test>
  [[nodiscard]] Places those(Places places, const Test& test) const {
    for (std::size_t place = 0; place <= name_.size(); ++place) {
      if (places[place] && !test(place)) places[place] = false;
    }
    return places;
  }

  Places repeat(const Node& node, Places reached) {
    const Node& part = node.parts[0];
    for (int count = 0; count < node.least && reached.any(); ++count) reached = ends(part, reached);
    if (part.kind == Kind::byte && node.most == unlimited) {  // Most patterns start with .*, so it takes one pass.
      for (std::size_t place = 0; place < name_.size(); ++place) {
        if (reached[place] && is_at(part.bytes, place)) reached[place + 1] = true;
      }
      return reached;
    }
    Places fresh = reached;
    for (int count = node.least; count < node.most && fresh.any(); ++count) {
      fresh = ends(part, fresh) & ~reached;
      reached |= fresh;
    }
    return reached;
  }

  std::string_view name_;
  int steps_ = 0;
};

/// Adds `node` to the end of each outline. A choice multiplies the outlines while they stay within `most`.
void extend(std::vector<std::string>& outlines, const Node& node, std::size_t most) {
  if (node.kind == Kind::sequence || (node.kind == Kind::choice && node.parts.size() == 1)) {
    for (const Node& part : node.parts) extend(outlines, part, most);
  } else if (node.kind == Kind::choice && outlines.size() * node.parts.size() <= most) {
    const std::vector<std::string> starts = std::exchange(outlines, {});
    for (const Node& part : node.parts) {
      std::vector<std::string> branch = starts;
      extend(branch, part, most / node.parts.size());
      std::ranges::move(branch, std::back_inserter(outlines));
    }
  } else if (node.kind == Kind::byte) {
    for (std::string& outline : outlines) {
      if (outline.size() < Pattern::max_name_bytes) outline += node.plain;
    }
  } else if (node.kind == Kind::choice || node.kind == Kind::repeat) {
    for (std::string& outline : outlines) {
      if (!outline.ends_with(Pattern::any_bytes)) outline += Pattern::any_bytes;
    }
  }
}

}  // namespace

Pattern::Pattern(std::string text) : text_(std::move(text)), root_(Parser(text_).parse()) {}

void Pattern::require_short(std::string_view name) {
  if (name.size() > max_name_bytes) {
    fail(ErrorKind::file, "a name of more than {} bytes cannot be matched with a pattern", max_name_bytes);
  }
}

std::vector<std::string> Pattern::outlines() const {
  // The outlines must not take much more memory than the text. Those of a list of whole names, a|b|c, are no longer.
  const std::size_t most = std::min(std::max<std::size_t>(root_.parts.size(), 4), text_.size() / 16);
  std::vector<std::string> outlines(1);
  extend(outlines, root_, most);
  for (std::string& outline : outlines) {
    if (outline.ends_with(any_bytes)) outline.pop_back();
  }
  return outlines;
}

bool Pattern::matches(std::string_view name) const {
  require_short(name);
  Matcher matcher(name);
  const bool found = matcher.ends(root_, Places(1)).any();
  if (matcher.gave_up()) fail(ErrorKind::file, "the pattern {} takes too long to match", quote(text_));
  return found;
}

}  // namespace tileweft::detail

// NOLINTEND(misc-no-recursion)
