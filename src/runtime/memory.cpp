#include "runtime/memory.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"
#include "runtime/ranks/deferred_free.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail {

namespace {

Memory allocate_on_gpu(int gpu, std::size_t bytes) {
  try {
    return driver::allocate(gpu, bytes);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory || !free_deferred()) throw;
  }
  return driver::allocate(gpu, bytes);
}

}  // namespace

Memory allocate(Device device, std::size_t bytes) {
  bytes = round_up(std::max<std::size_t>(bytes, 1), memory_alignment);
  if (device.is_cuda()) return allocate_on_gpu(device.index, bytes);
  void* data = std::aligned_alloc(memory_alignment, bytes);
  if (data == nullptr) {
    fail(ErrorKind::out_of_memory, "too little host memory: could not allocate {}",
         bytes_text(static_cast<double>(bytes)));
  }
  return {static_cast<std::byte*>(data), [](std::byte* memory) { std::free(memory); }};
}

void copy_and_wait(Device device, void* to, const void* from, std::size_t bytes, Stream stream) {
  if (device.is_cuda()) return driver::copy_and_wait(device.index, to, from, bytes, stream);
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

std::size_t WorkspaceLayout::reserve(std::size_t bytes) {
  return std::exchange(used_, used_ + round_up(bytes, memory_alignment));
}

Memory claim_workspace(std::string_view operation, const WorkspaceLayout& layout, Workspace given, const Queue& queue) {
  const std::size_t bytes = layout.bytes();
  if (bytes == 0) return nullptr;
  if (given.data == nullptr) {
    return queue.device.is_cuda() ? driver::allocate_on_stream(queue.device.index, bytes, queue.stream)
                                  : allocate(queue.device, bytes);
  }
  if (given.bytes < bytes) {
    fail(ErrorKind::invalid_argument, "{}: the workspace has {} bytes, but this call needs {}", operation, given.bytes,
         bytes);
  }
  std::align(memory_alignment, bytes - memory_alignment, given.data, given.bytes);
  return {Memory(), static_cast<std::byte*>(given.data)};  // Points there and owns nothing.
}

}  // namespace tileweft::detail
