#include "tests/emulator/global_memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "runtime/arithmetic.hpp"
#include "runtime/fail.hpp"
#include "tests/emulator/streams.hpp"

namespace tileweft::emulator {
namespace {

constexpr std::size_t arena_bytes = std::size_t{64} << 30U;
constexpr std::size_t page_bytes = 4096;

void* reserve(std::size_t bytes) {
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(data != MAP_FAILED, "cannot reserve addresses for the GPUs' memory");
  return data;
}

auto* const arena = static_cast<std::byte*>(reserve(arena_bytes));
/// The allocation that each page belongs to.
auto** const pages = static_cast<Allocation**>(reserve(arena_bytes / page_bytes * sizeof(void*)));
std::atomic<std::size_t> used = page_bytes;

std::size_t place_in_arena(const void* pointer) {
  return std::bit_cast<std::uintptr_t>(pointer) - std::bit_cast<std::uintptr_t>(arena);
}

}  // namespace

std::shared_ptr<std::byte> allocate_global(int owner, std::size_t bytes) {
  const std::size_t span = detail::round_up(bytes, page_bytes);
  const std::size_t start = bytes < arena_bytes / 8 ? used.fetch_add(span + 16 * page_bytes) : arena_bytes;
  if (start + span >= arena_bytes) detail::fail(ErrorKind::out_of_memory, "too little memory on the emulated GPU");
  auto* const allocation = new Allocation{{arena + start, bytes}, owner, owner == host ? ~0ULL : 1ULL << owner};
  std::fill_n(pages + start / page_bytes, span / page_bytes, allocation);
  std::memset(arena + start, 0xFF, bytes);
  return {arena + start, [=](std::byte* data) {
            const std::scoped_lock lock(machine_mutex());
            std::fill_n(pages + start / page_bytes, span / page_bytes, nullptr);
            delete allocation;
            ::madvise(data, span, MADV_DONTNEED);
          }};
}

bool is_global(const void* pointer) { return place_in_arena(pointer) < arena_bytes; }

Allocation* find_allocation(const void* pointer) {
  Allocation* const found = is_global(pointer) ? pages[place_in_arena(pointer) / page_bytes] : nullptr;
  return found != nullptr && found->offset_of(pointer) < found->bytes.size() ? found : nullptr;
}

Allocation& check_global(int gpu, const void* pointer, std::size_t bytes) {
  Allocation* const found = find_allocation(pointer);
  if (found == nullptr || found->offset_of(pointer) + bytes > found->bytes.size())
    report_fault(fmt::format("an access to {} bytes of global memory at {} is out of bounds", bytes, pointer));
  require((found->users >> gpu & 1U) != 0, "GPU {} has not mapped this memory of GPU {}", gpu, found->owner);
  return *found;
}

void touch_global(std::span<const std::byte> bytes, BulkAccess& access) {
  if (bytes.empty()) return;
  Allocation* const allocation = find_allocation(bytes.data());
  if (allocation == nullptr) report_fault("global memory is freed while a copy is using it");
  access.touch(allocation->shadow, allocation->offset_of(bytes.data()), bytes.size());
}

}  // namespace tileweft::emulator
