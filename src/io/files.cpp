#include "io/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string_view>
#include <system_error>

#include "runtime/driver/descriptor.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot(std::string_view action, const fs::path& path, int error = errno) {
  fail(ErrorKind::file, "cannot {} {}: {}", action, path.string(), std::generic_category().message(error));
}

/// Follows links, so that a file is replaced and not the link to it.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  fs::path target = error ? absolute : fs::weakly_canonical(absolute, error);
  if (error) cannot("write", path, error.value());
  return target;
}

bool write_all(int file, std::span<const std::span<const std::byte>> pieces) {
  for (std::span<const std::byte> rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = ::write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest = rest.subspan(written);
    }
  }
  return ::fsync(file) == 0;
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.get() < 0 || ::fstat(file.get(), &status) != 0) cannot("read", path);
  if (!S_ISREG(status.st_mode)) fail(ErrorKind::file, "cannot read {}: it is not a regular file", path.string());
  size_ = status.st_size;
  if (size_ == 0) return;
  void* data = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) cannot("read", path);
  data_ = {static_cast<std::byte*>(data), [size = size_](std::byte* mapped) { ::munmap(mapped, size); }};
}

void require_writable(const fs::path& path) {
  const fs::path target = resolved(path);
  struct stat status{};
  if (::stat(target.c_str(), &status) == 0) {
    if (!S_ISREG(status.st_mode)) fail(ErrorKind::file, "cannot write {}: it is not a regular file", path.string());
    if (::access(target.c_str(), W_OK) != 0) cannot("write", path);
  }
  if (::access((target.parent_path() / ".").c_str(), W_OK) != 0) cannot("write", path);
}

void write_whole_file(const fs::path& path, std::span<const std::span<const std::byte>> pieces) {
  require_writable(path);
  const fs::path target = resolved(path);
  const fs::path draft = target.parent_path() / fmt::format(".tileweft-{:08x}.partial", std::random_device()());
  struct stat old{};
  const mode_t mode = ::stat(target.c_str(), &old) == 0 ? old.st_mode & 0777U : 0666U;
  const Descriptor file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (file.get() < 0) cannot("write", path);
  if (write_all(file.get(), pieces) && ::rename(draft.c_str(), target.c_str()) == 0) return;
  const int error = errno;
  ::unlink(draft.c_str());
  cannot("write", path, error);
}

}  // namespace tileweft::detail
