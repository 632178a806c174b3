#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.hpp"

namespace tileweft::detail {

/// Settings that may stand in several JSON objects, each under any of several names, as people and tools write them:
/// in any case, and with or without quotes. Null is unset. A getter throws if two places disagree.
class Settings {
 public:
  using Names = std::initializer_list<const char*>;

  struct Source {
    std::string place;  ///< For messages: a file, and perhaps where in it.
    const Json* object;
  };

  /// The objects must outlive this.
  explicit Settings(std::vector<Source> sources);

  /// The first source's place.
  [[nodiscard]] const std::string& place() const { return sources_.front().place; }

  [[nodiscard]] const std::vector<Source>& sources() const { return sources_; }
  /// The settings in `object`, which stands among these under `key`.
  [[nodiscard]] Settings nested(std::string_view key, const Json& object) const;

  /// In lower case.
  [[nodiscard]] std::optional<std::string> word(Names names) const;
  [[nodiscard]] std::optional<std::int64_t> integer(Names names) const;
  [[nodiscard]] std::optional<bool> flag(Names names) const;

  /// As it stands in the first source in which it is not empty, or null.
  [[nodiscard]] const Json& raw(const char* name) const;
  /// Empty if unset.
  [[nodiscard]] const Json::object_t& object(const char* name) const;
  [[nodiscard]] std::vector<std::string> strings(const char* name) const;

 private:
  template <class Value>
  std::optional<Value> get(Names names, std::string_view kind, std::optional<Value> (*convert)(const Json&)) const;

  std::vector<Source> sources_;
};

}  // namespace tileweft::detail
