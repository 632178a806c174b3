#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tileweft::detail {

/// Patterns of which the first that matches a name wins. A config may have one for each layer, so a name is not tried
/// against each in turn: the patterns' sorted outlines pick out the few that could match it.
class PatternList {
 public:
  PatternList() = default;
  /// Throws as `Pattern` does, and if the texts are absurdly long.
  explicit PatternList(std::vector<std::string> texts);

  /// The place of the first pattern that matches at the start of `name`.
  [[nodiscard]] std::optional<std::size_t> first_match(std::string_view name) const;

 private:
  struct Outline {
    std::string text;
    std::size_t pattern;
  };
  class Search;

  /// A parsed pattern takes 70 times the memory of its text, so each is parsed again when it is tried.
  std::vector<std::string> texts_;
  std::vector<Outline> outlines_;
};

}  // namespace tileweft::detail
