#include "io/json.hpp"

#include <algorithm>
#include <deque>
#include <vector>

#include "io/files.hpp"
#include "io/json_reader.hpp"
#include "runtime/fail.hpp"

// NOLINTBEGIN(misc-no-recursion): the reader limits the depth.

namespace tileweft::detail {
namespace {

/// A value takes up to 150 bytes in memory, however short its text is, so a file may hold only so many for its size.
std::size_t max_tree_values(std::size_t bytes) { return std::clamp<std::size_t>(bytes / 16, 50'000, 1'000'000); }

class Builder {
 public:
  Builder(std::string_view text, const std::string& subject)
      : reader_(text, subject), subject_(subject), bytes_(text.size()) {}

  Json document() {
    Json root = object();
    reader_.finish();
    return root;
  }

 private:
  Json value() {
    if (++values_ > max_tree_values(bytes_)) {
      fail(ErrorKind::file, "{} has more than {} values, the most for a config of {} bytes", subject_,
           max_tree_values(bytes_), bytes_);
    }
    if (reader_.is_at('{')) return object();
    if (!reader_.is_at('[')) return reader_.scalar();
    Json list = Json::array();
    reader_.elements([&] { list.push_back(value()); });
    return list;
  }

  /// The members are gathered first: an ordered object searches for each new key, and copies its values as it grows.
  Json object() {
    const auto first = std::ssize(members_);
    reader_.members([&](std::string key) { members_.emplace_back(std::move(key), value()); });
    const std::ranges::subrange own(members_.begin() + first, members_.end());
    std::vector<std::pair<std::size_t, std::string_view>> keys;  // Hashes sort faster than names with a common start.
    keys.reserve(own.size());
    for (const auto& member : own) keys.emplace_back(std::hash<std::string>()(member.first), member.first);
    std::ranges::sort(keys);
    if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end()) {
      reader_.refuse(fmt::format("the key {} appears twice", quote(twice->second)));
    }
    Json result = Json::object();
    auto& members = result.get_ref<Json::object_t&>();
    members.reserve(own.size());
    for (auto& [key, member] : own) members.emplace_back(std::move(key), std::move(member));
    members_.resize(first);
    return result;
  }

  JsonReader reader_;
  std::string subject_;
  std::size_t bytes_;
  std::size_t values_ = 0;
  std::deque<std::pair<std::string, Json>> members_;  ///< Of every object that is still open.
};

constexpr std::size_t max_quoted_bytes = 300;

/// Stops soon after `text` is too long, so that quoting a huge value costs little.
void append(std::string& text, const Json& value) {
  if (!value.is_structured()) {
    text += value.is_string() ? quote(value.get_ref<const std::string&>()) : value.dump();
    return;
  }
  text += value.is_object() ? '{' : '[';
  for (auto item = value.begin(); item != value.end() && text.size() <= max_quoted_bytes; ++item) {
    if (item != value.begin()) text += ',';
    if (value.is_object()) text += quote(item.key()) + ':';
    append(text, *item);
  }
  text += value.is_object() ? '}' : ']';
}

std::string cut_short(const std::string& text) {
  return text.size() <= max_quoted_bytes ? text : text.substr(0, max_quoted_bytes) + "...";
}

}  // namespace

Json read_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  return Builder(file.text(), path.string()).document();
}

std::string quote(std::string_view text) {
  return cut_short(Json(text.substr(0, max_quoted_bytes)).dump(-1, ' ', true, Json::error_handler_t::replace));
}

std::string quote_value(const Json& value) {
  std::string text;
  append(text, value);
  return cut_short(text);
}

}  // namespace tileweft::detail

// NOLINTEND(misc-no-recursion)
