#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace tileweft::cli {

/// A command's findings: lines for people, or one JSON object.
class Report {
 public:
  using Json = nlohmann::ordered_json;

  /// Adds a line, and the same facts as members of the object.
  void add(std::string_view label, std::string_view text, const Json& facts = Json::object());
  void add_facts(const Json& facts) { json_.update(facts); }
  void print(bool as_json) const;
  /// Prints the lines so far, which `print` then leaves out.
  void print_lines_so_far() {
    print(false);
    text_.clear();
  }

 private:
  std::string text_;
  Json json_ = Json::object();
};

/// One line on standard error that says what is going on, if that is a terminal. It is erased at the end.
class Progress {
 public:
  explicit Progress(bool is_wanted = true) : is_wanted_(is_wanted) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { show(""); }

  void show(std::string_view text);

 private:
  bool is_wanted_;
  bool shown_ = false;
};

}  // namespace tileweft::cli
