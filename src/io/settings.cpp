#include "io/settings.hpp"

#include <charconv>
#include <tuple>

#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

/// A string's contents, or any other value as it is written; trimmed, and in lower case. No setting that we know is
/// long, so the rest is not copied.
std::string plain_text(const Json& value) {
  std::string text = value.is_string() ? value.get_ref<const std::string&>().substr(0, 300) : quote_value(value);
  text.erase(text.find_last_not_of(' ') + 1);
  text.erase(0, text.find_first_not_of(' '));
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return text;
}

std::optional<std::string> as_word(const Json& value) {
  return value.is_structured() ? std::nullopt : std::optional(plain_text(value));
}

std::optional<std::int64_t> as_integer(const Json& value) {
  const std::string text = plain_text(value);
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::string_view rest = std::string_view(text).substr(end - text.data());
  return error == std::errc() && (rest.empty() || rest == ".0") ? std::optional(number) : std::nullopt;
}

std::optional<bool> as_flag(const Json& value) {
  const std::string text = plain_text(value);
  if (text == "true" || text == "1") return true;
  return text == "false" || text == "0" ? std::optional(false) : std::nullopt;
}

[[noreturn]] void refuse(std::string_view place, std::string_view name, const Json& value, std::string_view kind) {
  fail(ErrorKind::file, "{}: {} is {}, but must be {}", place, name, quote_value(value), kind);
}

}  // namespace

Settings::Settings(std::vector<Source> sources) : sources_(std::move(sources)) {
  for (const auto& [place, object] : sources_) {
    if (!object->is_object()) fail(ErrorKind::file, "{} is {}, but must be an object", place, quote_value(*object));
  }
}

template <class Value>
std::optional<Value> Settings::get(Names names, std::string_view kind,
                                   std::optional<Value> (*convert)(const Json&)) const {
  std::optional<Value> result;
  using Statement = std::tuple<const char*, const Json*, const std::string*>;
  const auto text_of = [](const Statement& statement) {
    const auto& [name, value, place] = statement;
    return fmt::format("{} is {} in {}", name, quote_value(*value), *place);
  };
  Statement origin;
  for (const auto& [place, object] : sources_) {
    for (const char* name : names) {
      const auto found = object->find(name);
      if (found == object->end() || found->is_null()) continue;
      const std::optional<Value> value = convert(*found);
      if (!value) refuse(place, name, *found, kind);
      const Statement statement{name, &*found, &place};
      if (result && result != value) fail(ErrorKind::file, "{}, but {}", text_of(origin), text_of(statement));
      result = value;
      origin = statement;
    }
  }
  return result;
}

std::optional<std::string> Settings::word(Names names) const { return get(names, "a string", as_word); }

std::optional<std::int64_t> Settings::integer(Names names) const { return get(names, "a whole number", as_integer); }

std::optional<bool> Settings::flag(Names names) const { return get(names, "true or false", as_flag); }

const Json& Settings::raw(const char* name) const {
  static const Json unset;
  const Json* result = &unset;
  for (const auto& [place, object] : sources_) {
    if (const auto found = object->find(name); found != object->end() && result->empty()) result = &*found;
  }
  return *result;
}

Settings Settings::nested(std::string_view key, const Json& object) const {
  return Settings({{fmt::format("{} at {}", place(), quote(key)), &object}});
}

const Json::object_t& Settings::object(const char* name) const {
  const Json& value = raw(name);
  if (value.is_object()) return value.get_ref<const Json::object_t&>();
  if (!value.is_null()) refuse(place(), name, value, "an object");
  static const Json::object_t empty;
  return empty;
}

std::vector<std::string> Settings::strings(const char* name) const {
  // Null iterates as nothing, and a lone string as itself.
  const Json& value = raw(name);
  std::vector<std::string> result;
  for (const Json& item : value) {
    if (value.is_object() || !item.is_string()) refuse(place(), name, value, "a list of strings");
    result.push_back(item.get<std::string>());
  }
  return result;
}

}  // namespace tileweft::detail
