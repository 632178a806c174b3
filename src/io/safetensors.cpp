#include "io/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <optional>
#include <string_view>

#include "io/json.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

using Entry = SafetensorsFile::Entry;

static_assert(std::endian::native == std::endian::little);
constexpr std::size_t length_bytes = sizeof(std::uint64_t);
/// The format's own limit.
constexpr std::uint64_t max_header_bytes = 100'000'000;
/// In the order of `DType`.
constexpr std::array<std::string_view, 5> dtype_names{"F16", "BF16", "F32", "I32", "I8"};

/// Nothing for a type that is narrower than a byte or newer than this list, whose size goes unchecked.
std::optional<int> element_bytes(std::string_view dtype) {
  if (dtype == "BOOL" || dtype == "U8" || dtype == "I8" || dtype.starts_with("F8_")) return 1;
  if (dtype == "F16" || dtype == "BF16" || dtype == "U16" || dtype == "I16") return 2;
  if (dtype == "F32" || dtype == "U32" || dtype == "I32") return 4;
  if (dtype == "F64" || dtype == "U64" || dtype == "I64") return 8;
  return std::nullopt;
}

template <class... Values>
[[noreturn]] void damaged(fmt::format_string<Values...> message, Values&&... values) {
  fail(ErrorKind::file, message, std::forward<Values>(values)...);
}

std::string_view header_text(std::span<const std::byte> file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (text.starts_with("version https://git-lfs")) damaged("it is a Git LFS pointer; fetch the file itself");
  if (text.starts_with("PK\3\4") && !text.substr(0, length_bytes + 1).ends_with('{')) {
    damaged("it is a zip archive, such as a PyTorch checkpoint");
  }
  if (file.size() < length_bytes) damaged("it is truncated: {} bytes cannot hold a header", file.size());
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), length_bytes);
  if (length > max_header_bytes) damaged("it does not start with the length of a header");
  if (length > file.size() - length_bytes) {
    damaged("it is truncated: its header takes {} bytes, and only {} follow", length, file.size() - length_bytes);
  }
  return text.substr(length_bytes, length);
}

Entry parse_entry(const std::string& name, const Json& json) {
  const auto counts = [&](const char* field) {
    const auto is_count = [](const Json& value) {
      return value.is_number_unsigned() && value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
    };
    if (!json.contains(field) || !json[field].is_array() ||
        !std::all_of(json[field].begin(), json[field].end(), is_count)) {
      damaged("tensor {} needs a list of whole numbers as its {}", quote(name), field);
    }
    return json[field].get<std::vector<std::int64_t>>();
  };
  if (!json.contains("dtype") || !json["dtype"].is_string()) damaged("tensor {} has no dtype", quote(name));
  const std::vector<std::int64_t> offsets = counts("data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    damaged("tensor {} has data_offsets [{}], which are not a start and an end", quote(name), fmt::join(offsets, ", "));
  }
  Entry entry{.dtype = json["dtype"].get<std::string>(),
              .shape = counts("shape"),
              .begin = static_cast<std::uint64_t>(offsets[0]),
              .end = static_cast<std::uint64_t>(offsets[1])};
  if (const std::optional<int> element = element_bytes(entry.dtype)) {
    double bytes = *element;  // Exact for any file that can exist, and it cannot wrap.
    for (const std::int64_t size : entry.shape) bytes *= static_cast<double>(size);
    if (bytes != static_cast<double>(entry.end - entry.begin)) {
      damaged("tensor {} of shape [{}] takes {} bytes, but its offsets span {}", quote(name),
              fmt::join(entry.shape, ", "), bytes, entry.end - entry.begin);
    }
  }
  return entry;
}

/// The tensors must cover the data exactly, with no gap and no overlap.
void check_coverage(const std::map<std::string, Entry>& entries, std::uint64_t data_bytes) {
  std::multimap<std::pair<std::uint64_t, std::uint64_t>, std::string> by_place;
  for (const auto& [name, entry] : entries) by_place.emplace(std::pair(entry.begin, entry.end), name);
  std::uint64_t covered = 0;
  for (const auto& [place, name] : by_place) {
    if (place.first != covered) {
      damaged("tensor {} starts at byte {}, but those before it end at {}", quote(name), place.first, covered);
    }
    covered = place.second;
    if (covered > data_bytes) {
      damaged("it is truncated: tensor {} ends at byte {} of the data, which has {}", quote(name), covered, data_bytes);
    }
  }
  if (covered < data_bytes) damaged("{} bytes follow its last tensor", data_bytes - covered);
}

template <class Integer>
std::vector<std::int64_t> widened(std::span<const std::byte> bytes) {
  std::vector<Integer> values(bytes.size() / sizeof(Integer));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  return {values.begin(), values.end()};
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path), file_(path) {
  try {
    const std::string_view text = header_text(file_.bytes());
    const Json header = parse_object(text, "its header");
    for (const auto& item : header.items()) {
      if (item.key() != "__metadata__") entries_.emplace(item.key(), parse_entry(item.key(), item.value()));
    }
    data_ = file_.bytes().subspan(length_bytes + text.size());
    check_coverage(entries_, data_.size());
  } catch (const Error& error) {
    fail(ErrorKind::file, "{} is not a valid safetensors file: {}", path.string(), error.what());
  }
}

std::string SafetensorsFile::summary() const {
  constexpr std::size_t most = 6;
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) {
    if (names.size() < most) names.push_back(quote(name));
  }
  if (entries_.size() > most) names.push_back(fmt::format("and {} more", entries_.size() - most));
  return names.empty() ? "no tensors" : fmt::to_string(fmt::join(names, ", "));
}

const Entry& SafetensorsFile::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    fail(ErrorKind::file, "{} has no tensor {}; it has {}", path_.string(), quote(name), summary());
  }
  return found->second;
}

ConstTensor SafetensorsFile::tensor(const std::string& name, Kind kind) const {
  const Entry& entry = this->entry(name);
  const auto index = static_cast<std::size_t>(std::ranges::find(dtype_names, entry.dtype) - dtype_names.begin());
  const bool is_allowed =
      entry.dtype == "I8" ? kind == Kind::operands : (entry.dtype == "I32") == (kind == Kind::integers);
  if (index == dtype_names.size() || !is_allowed) {
    constexpr std::array allowed{"F16, BF16 or F32", "I32", "F16, BF16, F32 or I8"};
    fail(ErrorKind::wrong_type, "tensor {} of {} is {}, but must be {}", quote(name), path_.string(),
         quote(entry.dtype), allowed.at(static_cast<std::size_t>(kind)));
  }
  if (entry.shape.size() > Dims::capacity) {
    fail(ErrorKind::file, "tensor {} of {} has {} dimensions, but may have at most {}", quote(name), path_.string(),
         entry.shape.size(), Dims::capacity);
  }
  return {data_.data() + entry.begin, static_cast<DType>(index), Device::cpu(), Dims(entry.shape)};
}

std::vector<std::int64_t> SafetensorsFile::integers(const std::string& name) const {
  const Entry& entry = this->entry(name);
  const std::span<const std::byte> bytes = data_.subspan(entry.begin, entry.end - entry.begin);
  if (entry.dtype == "I8") return widened<std::int8_t>(bytes);
  if (entry.dtype == "I32") return widened<std::int32_t>(bytes);
  if (entry.dtype == "I64") return widened<std::int64_t>(bytes);
  fail(ErrorKind::wrong_type, "tensor {} of {} is {}, but must be I8, I32 or I64", quote(name), path_.string(),
       quote(entry.dtype));
}

void write_safetensors(const std::filesystem::path& path, const std::map<std::string, ConstTensor>& tensors) {
  Json header = Json::object();
  std::vector<std::span<const std::byte>> pieces(2);
  std::size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    std::size_t bytes = size_of(tensor.dtype);
    for (const std::int64_t size : tensor.sizes) bytes *= size;
    header[name] = {{"dtype", dtype_names.at(static_cast<std::size_t>(tensor.dtype))},
                    {"shape", std::vector(tensor.sizes.begin(), tensor.sizes.end())},
                    {"data_offsets", {offset, offset + bytes}}};
    pieces.emplace_back(static_cast<const std::byte*>(tensor.data), bytes);
    offset += bytes;
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), length_bytes), ' ');  // So that the data is aligned.
  const std::uint64_t length = text.size();
  pieces[0] = std::as_bytes(std::span(&length, 1));
  pieces[1] = std::as_bytes(std::span(text));
  write_whole_file(path, pieces);
}

}  // namespace tileweft::detail
