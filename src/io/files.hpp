#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace tileweft::detail {

/// A file's bytes, read in as they are touched.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_.get(), size_}; }
  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(data_.get()), size_}; }

 private:
  std::shared_ptr<std::byte> data_;
  std::size_t size_ = 0;
};

/// Throws if `write_whole_file` is bound to fail, so that long work need not be done first.
void require_writable(const std::filesystem::path& path);

/// The file appears whole or not at all, and one that it replaces is kept until then.
void write_whole_file(const std::filesystem::path& path, std::span<const std::span<const std::byte>> pieces);

}  // namespace tileweft::detail
