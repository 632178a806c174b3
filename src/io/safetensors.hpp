#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "io/files.hpp"
#include "tileweft/tensor.hpp"

// A safetensors file is the length of its header (8 bytes, little-endian), the header (JSON), and the tensors' bytes.

namespace tileweft::detail {

class SafetensorsFile {
 public:
  enum class Kind : std::uint8_t {
    floats,
    integers,
    operands,  ///< Floats or I8.
  };

  struct Entry {
    std::string dtype;
    std::vector<std::int64_t> shape;
    std::uint64_t begin;
    std::uint64_t end;
  };

  /// Throws unless the whole header is consistent, with itself and with the file's length.
  explicit SafetensorsFile(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Throws if there is no such tensor.
  [[nodiscard]] const Entry& entry(const std::string& name) const;
  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Whether both files give this tensor the same type, shape and bytes.
  [[nodiscard]] bool has_same(const std::string& name, const SafetensorsFile& other) const;
  /// The first few names, for a message.
  [[nodiscard]] std::string summary() const;
  /// A view that lives as long as this object, and may start at any address. Throws if there is no such tensor, or
  /// if it is not of that kind.
  [[nodiscard]] ConstTensor tensor(const std::string& name, Kind kind = Kind::floats) const;
  /// A copy of the elements of a tensor of I8, I32 or I64.
  [[nodiscard]] std::vector<std::int64_t> integers(const std::string& name) const;
  /// Those of one of this file's entries, whatever its type.
  [[nodiscard]] std::span<const std::byte> bytes(const Entry& entry) const {
    return data_.subspan(entry.begin, entry.end - entry.begin);
  }

 private:
  std::filesystem::path path_;
  MappedFile file_;
  std::span<const std::byte> data_;
  std::map<std::string, Entry> entries_;
};

/// The tensors must be contiguous and on the host.
void write_safetensors(const std::filesystem::path& path, const std::map<std::string, ConstTensor>& tensors);

}  // namespace tileweft::detail
