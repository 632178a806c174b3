#pragma once

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <ranges>
#include <string>

// Flags whose errors say what was expected. The parser's own would read 010 as octal, and let some overflows wrap.

namespace tileweft::cli {

/// `name` is for the error.
template <class Number>
Number parse_number(const std::string& name, const std::string& text, Number least, Number most) {
  const char* last = text.data() + text.size();
  Number value{};
  const auto [end, status] = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), last, value);
  if (status == std::errc() && end == last && value >= least && value <= most) return value;
  throw CLI::ValidationError(fmt::format("{} is '{}', but must be a {}number from {} to {}", name, text,
                                         std::is_integral_v<Number> ? "whole " : "", least, most));
}

template <class Target, class Number>
void add_number(CLI::App& command, const std::string& name, Target& target, std::type_identity_t<Number> least,
                Number most, const std::string& help) {
  const auto assign = [=, &target](const std::string& text) {
    target = parse_number(name.substr(0, name.find(',')), text, least, most);
  };
  command.add_option_function<std::string>(name, assign, help)->type_name(std::is_integral_v<Number> ? "INT" : "FLOAT");
}

/// Takes one of `choices`, in any letter case, with `_` for `-`.
template <class Target, class Value>
CLI::Option* add_choice(CLI::App& command, const std::string& name, Target& target,
                        const std::map<std::string, Value>& choices, const std::string& help) {
  const auto assign = [=, &target](const std::string& text) {
    std::string key;
    for (const char letter : text) key += letter == '_' ? '-' : std::tolower(letter, std::locale::classic());
    if (!choices.contains(key)) {
      throw CLI::ValidationError(
          fmt::format("{} is '{}', but must be one of {}", name, text, fmt::join(std::views::keys(choices), ", ")));
    }
    target = choices.at(key);
  };
  return command.add_option_function<std::string>(name, assign, help)->type_name("NAME");
}

}  // namespace tileweft::cli
