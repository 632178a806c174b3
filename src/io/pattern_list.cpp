#include "io/pattern_list.hpp"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "io/json.hpp"
#include "io/pattern.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

constexpr std::size_t max_pattern_bytes = 50'000;
constexpr std::size_t max_total_bytes = 4'000'000;

}  // namespace

/// Follows a name through all outlines at once. Sorted outlines are a trie: those with a common start lie together.
class PatternList::Search {
 public:
  Search(std::span<const Outline> outlines, std::string_view name) {
    enter({outlines, 0});
    for (const char byte : name) {
      std::vector<Branch> branches = std::exchange(reached_, {});
      branches.insert(branches.end(), after_gaps_.begin(), after_gaps_.end());
      for (const Branch& branch : branches) {
        enter(child(branch, Pattern::any_byte));
        if (byte != Pattern::any_byte && byte != Pattern::any_bytes) enter(child(branch, byte));
      }
    }
  }

  /// The patterns with an outline that fits, in order.
  [[nodiscard]] const std::set<std::size_t>& candidates() const { return candidates_; }

 private:
  /// The outlines that share their first `depth` bytes.
  struct Branch {
    std::span<const Outline> outlines;
    std::size_t depth;
  };

  static Branch child(const Branch& branch, char byte) {
    const auto next_byte = [&](const Outline& outline) {
      return static_cast<unsigned char>(outline.text[branch.depth]);
    };
    return {std::ranges::equal_range(branch.outlines, static_cast<unsigned char>(byte), {}, next_byte),
            branch.depth + 1};
  }

  void enter(Branch branch) {
    while (!branch.outlines.empty() && branch.outlines.front().text.size() == branch.depth) {
      candidates_.insert(branch.outlines.front().pattern);
      branch.outlines = branch.outlines.subspan(1);
    }
    if (branch.outlines.empty()) return;
    reached_.push_back(branch);
    // An outline never ends in a gap, nor has two in a row.
    const Branch gap = child(branch, Pattern::any_bytes);
    if (!gap.outlines.empty() && seen_gaps_.emplace(gap.outlines.data(), gap.depth).second) after_gaps_.push_back(gap);
  }

  std::vector<Branch> reached_;     ///< By the name's last byte.
  std::vector<Branch> after_gaps_;  ///< These stay open for the rest of the name.
  std::set<std::pair<const Outline*, std::size_t>> seen_gaps_;
  std::set<std::size_t> candidates_;
};

PatternList::PatternList(std::vector<std::string> texts) : texts_(std::move(texts)) {
  std::size_t total = 0;
  for (const std::string& text : texts_) {
    total += text.size();
    if (text.size() > max_pattern_bytes) {
      fail(ErrorKind::file, "the pattern {} has more than {} bytes", quote(text), max_pattern_bytes);
    }
  }
  if (total > max_total_bytes) {
    fail(ErrorKind::file, "its patterns have {} bytes, but may have at most {}", total, max_total_bytes);
  }
  for (std::size_t pattern = 0; pattern < texts_.size(); ++pattern) {
    for (std::string& outline : Pattern(texts_[pattern]).outlines()) outlines_.push_back({std::move(outline), pattern});
  }
  std::ranges::sort(outlines_, {}, &Outline::text);
}

std::optional<std::size_t> PatternList::first_match(std::string_view name) const {
  if (texts_.empty()) return std::nullopt;
  Pattern::require_short(name);
  const Search search(outlines_, name);
  for (const std::size_t pattern : search.candidates()) {
    if (Pattern(texts_[pattern]).matches(name)) return pattern;
  }
  return std::nullopt;
}

}  // namespace tileweft::detail
