#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace tileweft::detail {

/// Objects keep the order of their keys. Finding one key takes a search, so walk a large object instead.
using Json = nlohmann::ordered_json;

/// Reads a file of one object. Throws on bad syntax, a repeated key, or more values than any config has.
Json read_object(const std::filesystem::path& path);

/// A text for a message: escaped so that it stays on one line, and cut short if it is long.
std::string quote(std::string_view text);
std::string quote_value(const Json& value);

}  // namespace tileweft::detail
