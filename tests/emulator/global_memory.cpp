#include "tests/emulator/global_memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"
#include "tests/emulator/machine.hpp"

namespace tileweft::emulator {
namespace {

constexpr std::size_t arena_bytes = std::size_t{64} << 30U;
constexpr std::size_t page_bytes = 4096;

/// The allocation that a page belongs to.
struct Page {
  std::size_t end;  ///< Where the allocation ends in the arena, or 0 if there is none.
  int owner;
};

template <class Element>
Element* reserve(std::size_t count) {
  void* data = ::mmap(nullptr, count * sizeof(Element), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(data != MAP_FAILED, "cannot reserve addresses for the GPUs' memory");
  return static_cast<Element*>(data);
}

std::byte* const arena = reserve<std::byte>(arena_bytes);
Page* const pages = reserve<Page>(arena_bytes / page_bytes);
std::atomic<std::size_t> used = page_bytes;
std::array<std::array<std::atomic<bool>, gpu_count>, gpu_count> peer_access;

std::size_t offset_of(const void* pointer) {
  return std::bit_cast<std::uintptr_t>(pointer) - std::bit_cast<std::uintptr_t>(arena);
}

/// Checks an access to global or shared memory. Any other address is a thread's stack, its parameters, or the
/// emulator's own data.
void check_access(const void* pointer, std::size_t bytes, bool is_write) {
  Thread* thread = running();
  if (thread == nullptr) return;
  if (offset_of(pointer) < arena_bytes) {
    return thread->loads_constants && !is_write ? check_global(thread->block.grid.gpu, pointer, bytes)
                                                : thread->check_access(pointer, bytes);
  }
  for (Block& block : thread->block.cluster.blocks) {
    if (!block.shared.is_near(pointer)) continue;
    SharedMemory& shared = block.cluster.block(block.in_cluster()).shared;
    shared.access(shared.offset_of(pointer), bytes, is_write ? &thread->unfenced : nullptr);
  }
}

}  // namespace

std::shared_ptr<std::byte> allocate_global(int owner, std::size_t bytes) {
  const std::size_t span = detail::round_up(bytes, page_bytes);
  const std::size_t start = bytes < arena_bytes / 8 ? used.fetch_add(span + 16 * page_bytes) : arena_bytes;
  if (start + span >= arena_bytes) detail::fail(ErrorKind::out_of_memory, "too little memory on the emulated GPU");
  std::fill_n(pages + start / page_bytes, span / page_bytes, Page{start + bytes, owner});
  std::memset(arena + start, 0xFF, bytes);
  return {arena + start, [=](std::byte* data) {
            std::fill_n(pages + start / page_bytes, span / page_bytes, Page{});
            ::madvise(data, span, MADV_DONTNEED);
          }};
}

std::optional<int> owner_of(const void* pointer) {
  const std::size_t offset = offset_of(pointer);
  if (offset >= arena_bytes || offset >= pages[offset / page_bytes].end) return std::nullopt;
  return pages[offset / page_bytes].owner;
}

void allow_peer_access(int gpu, int peer) { peer_access.at(gpu).at(peer) = true; }

void check_global(int gpu, const void* pointer, std::size_t bytes) {
  const std::size_t offset = offset_of(pointer);
  const Page page = offset < arena_bytes ? pages[offset / page_bytes] : Page{};
  require(offset + bytes <= page.end, "an access to {} bytes of global memory at {} is out of bounds", bytes, pointer);
  require(page.owner == gpu || page.owner == host || peer_access[gpu][page.owner], "GPU {} has no access to GPU {}",
          gpu, page.owner);
}

// Kernels are compiled with the address sanitizer's calls before each load and store, but without its library. These
// stand in for it, and are how ordinary accesses are seen.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define TILEWEFT_ACCESS_HOOKS(bytes)                                                              \
  void __asan_load##bytes##_noabort(const void* pointer) { check_access(pointer, bytes, false); } \
  void __asan_store##bytes##_noabort(const void* pointer) { check_access(pointer, bytes, true); }
extern "C" {
TILEWEFT_ACCESS_HOOKS(1)
TILEWEFT_ACCESS_HOOKS(2)
TILEWEFT_ACCESS_HOOKS(4)
TILEWEFT_ACCESS_HOOKS(8)
TILEWEFT_ACCESS_HOOKS(16)
void __asan_loadN_noabort(const void* pointer, std::size_t bytes) { check_access(pointer, bytes, false); }
void __asan_storeN_noabort(const void* pointer, std::size_t bytes) { check_access(pointer, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char* /*module*/) {}
void __asan_after_dynamic_init() {}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace tileweft::emulator
