#include "io/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <string_view>

#include "io/json_reader.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

using Entry = SafetensorsFile::Entry;

static_assert(std::endian::native == std::endian::little);
constexpr std::size_t length_bytes = sizeof(std::uint64_t);
/// The largest models have about as many, in hundreds of files.
constexpr std::size_t max_tensors = 300'000;
/// As in NumPy.
constexpr std::size_t max_dimensions = 64;
constexpr std::size_t max_name_bytes = 4096;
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

std::string_view header_text(std::string_view text) {
  if (text.starts_with("version https://git-lfs")) damaged("it is a Git LFS pointer; fetch the file itself");
  if (text.starts_with("PK\3\4") && !text.substr(0, length_bytes + 1).ends_with('{')) {
    damaged("it is a zip archive, such as a PyTorch checkpoint");
  }
  if (text.size() < length_bytes) damaged("it is truncated: {} bytes cannot hold a header", text.size());
  std::uint64_t length = 0;
  std::memcpy(&length, text.data(), length_bytes);
  if (length > JsonReader::max_bytes) damaged("it does not start with the length of a header");
  if (length > text.size() - length_bytes) {
    damaged("it is truncated: its header takes {} bytes, and only {} follow", length, text.size() - length_bytes);
  }
  return text.substr(length_bytes, length);
}

using Counts = std::optional<std::vector<std::int64_t>>;

/// Nothing unless the next value is a list of whole numbers.
Counts read_counts(JsonReader& reader, const std::string& name, std::string_view field) {
  if (!reader.is_at('[')) return reader.skip(), std::nullopt;
  std::vector<std::int64_t> counts;
  reader.elements([&] {
    if (counts.size() == max_dimensions) {
      damaged("tensor {} has more than {} numbers as its {}", quote(name), max_dimensions, field);
    }
    counts.push_back(reader.count());
  });
  counts.shrink_to_fit();
  return std::ranges::count(counts, -1) == 0 ? Counts(std::move(counts)) : std::nullopt;
}

Entry read_entry(JsonReader& reader, const std::string& name) {
  std::optional<std::string> dtype;
  Counts shape;
  Counts offsets;
  const auto read_field = [&](const std::string& field) {
    const auto set = [&](auto& place, auto value) {
      if (place) damaged("tensor {} has its {} twice", quote(name), field);
      place = std::move(value);
    };
    if (field == "dtype" && reader.is_at('"')) return set(dtype, reader.string());
    if (field == "shape") return set(shape, read_counts(reader, name, field));
    if (field == "data_offsets") return set(offsets, read_counts(reader, name, field));
    reader.skip();
  };
  reader.is_at('{') ? reader.members(read_field) : reader.skip();
  if (!dtype) damaged("tensor {} has no dtype", quote(name));
  if (!offsets || !shape) {
    damaged("tensor {} needs a list of whole numbers as its {}", quote(name), offsets ? "shape" : "data_offsets");
  }
  if (offsets->size() != 2 || offsets->front() > offsets->back()) {
    damaged("tensor {} has data_offsets [{}], which are not a start and an end", quote(name),
            fmt::join(*offsets, ", "));
  }
  Entry entry{.dtype = *std::move(dtype),
              .shape = *std::move(shape),
              .begin = static_cast<std::uint64_t>(offsets->front()),
              .end = static_cast<std::uint64_t>(offsets->back())};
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
  std::vector<std::pair<std::pair<std::uint64_t, std::uint64_t>, std::string_view>> by_place;
  by_place.reserve(entries.size());
  for (const auto& [name, entry] : entries) by_place.emplace_back(std::pair(entry.begin, entry.end), name);
  std::ranges::sort(by_place, {}, [](const auto& tensor) { return tensor.first; });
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
    const std::string_view text = header_text(file_.text());
    JsonReader reader(text, "its header");
    reader.members([&](std::string name) {
      if (name == "__metadata__") return reader.skip();
      if (name.size() > max_name_bytes) damaged("the name {} has more than {} bytes", quote(name), max_name_bytes);
      if (entries_.size() == max_tensors) damaged("it has more than {} tensors", max_tensors);
      const auto [place, is_new] = entries_.try_emplace(std::move(name));
      if (!is_new) damaged("the key {} appears twice", quote(place->first));
      place->second = read_entry(reader, place->first);
    });
    reader.finish();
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

bool SafetensorsFile::has_same(const std::string& name, const SafetensorsFile& other) const {
  const Entry& ours = entry(name);
  const Entry& theirs = other.entry(name);
  return ours.dtype == theirs.dtype && ours.shape == theirs.shape &&
         std::ranges::equal(bytes(ours), other.bytes(theirs));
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
  const std::span<const std::byte> bytes = this->bytes(entry);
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
