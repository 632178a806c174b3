#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace tileweft::detail {

/// Objects keep the order of their keys. Finding one key takes a search, so walk a large object instead.
using Json = nlohmann::ordered_json;

/// Throws, with a phrase such as "it is not a JSON object", on bad syntax, a repeated key or absurd nesting.
Json parse_object(std::string_view text, std::string_view subject = "it");

/// Reads a file of one object as Python writes it, in which NaN and Infinity may stand. They become null.
Json read_object(const std::filesystem::path& path);

/// A value for a message: escaped so that it stays on one line, and cut short if it is long.
std::string quote(const Json& value);

}  // namespace tileweft::detail
