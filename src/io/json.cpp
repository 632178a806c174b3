#include "io/json.hpp"

#include <set>
#include <vector>

#include "io/files.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

/// Copying, comparing and printing a value all recurse.
constexpr std::size_t max_depth = 64;
/// As for the header of a safetensors file. The index of a model with 100,000 tensors takes 10 MB.
constexpr std::size_t max_file_bytes = 100'000'000;

/// The library's own builder lets the last of two equal keys win, and takes quadratic time over ordered ones.
class Builder : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(Json& root) : root_(&root) {}

  [[nodiscard]] const std::string& complaint() const { return complaint_; }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }
  bool start_object(std::size_t /*size*/) override { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    if (!open_.back().keys.insert(name).second) return stop(fmt::format("the key {} appears twice", quote(name)));
    open_.back().value.get_ref<Json::object_t&>().emplace_back(std::move(name), nullptr);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    // Without the library's code for the error, and without the input that it echoes, which may be any bytes.
    std::string_view text = error.what();
    text.remove_prefix(text.find(' ') + 1);
    return stop(std::string(text.substr(0, std::min<std::size_t>(text.find("; last read"), 200))));
  }

 private:
  struct Container {
    Json value;
    std::set<std::string> keys;
  };

  bool stop(std::string complaint) {
    complaint_ = std::move(complaint);
    return false;
  }

  bool add(Json value) {
    if (open_.empty()) {
      *root_ = std::move(value);
    } else if (open_.back().value.is_array()) {
      open_.back().value.push_back(std::move(value));
    } else {
      open_.back().value.get_ref<Json::object_t&>().back().second = std::move(value);
    }
    return true;
  }

  bool open(Json empty) {
    if (open_.size() == max_depth) return stop(fmt::format("values are nested more than {} deep", max_depth));
    open_.push_back({.value = std::move(empty), .keys = {}});
    return true;
  }

  bool close() {
    Json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  Json* root_;
  std::vector<Container> open_;
  std::string complaint_;
};

std::string without_special_floats(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t special = 0;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.starts_with(word)) special = word.size();
    }
    const std::string_view piece = text.substr(0, std::max<std::size_t>(special, text.front() == '\\' ? 2 : 1));
    if (piece == "\"") in_string = !in_string;
    result += special > 0 ? "null" : piece;
    text.remove_prefix(piece.size());
  }
  return result;
}

}  // namespace

Json parse_object(std::string_view text, std::string_view subject) {
  Json root;
  Builder builder(root);
  if (!Json::sax_parse(text, &builder)) {
    fail(ErrorKind::file, "{} is not a JSON object: {}", subject, builder.complaint());
  }
  if (!root.is_object()) fail(ErrorKind::file, "{} is not a JSON object", subject);
  return root;
}

Json read_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  const std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  if (text.size() > max_file_bytes) {
    fail(ErrorKind::file, "{} has {} bytes, but may have at most {}", path.string(), text.size(), max_file_bytes);
  }
  if (text.substr(0, 4).find('\0') != std::string_view::npos) {
    fail(ErrorKind::file, "{} is not UTF-8 text; if it is UTF-16, save it again as UTF-8", path.string());
  }
  return parse_object(without_special_floats(text), path.string());
}

std::string quote(const Json& value) {
  constexpr std::size_t most = 300;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= most ? text : text.substr(0, most) + "...";
}

}  // namespace tileweft::detail
