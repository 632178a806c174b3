// How a kernel's ordinary loads and stores are seen. Kernels are compiled with the address sanitizer's calls before
// each of them, but without its library, for which this file stands in.
//
// The sanitizer leaves out the call for a store that follows a load of the same address, as in `x += 1`, unless an
// opaque call lies between. Every instruction of the emulator is such a call, so each one first compares the bytes that
// were loaded since the previous instruction with their values then.

#include <algorithm>
#include <cstring>

#include "tests/emulator/global_memory.hpp"
#include "tests/emulator/machine.hpp"

namespace tileweft::emulator {
namespace {

struct Load {
  const std::byte* address;
  std::size_t bytes;
  std::array<std::byte, 16> values;
  const void* code;
};

std::vector<Load> recent_loads;

void see(const void* pointer, std::size_t bytes, Way way, const void* code) {
  Thread* const thread = running();
  if (thread == nullptr || !thread->touch(pointer, bytes, way, code) || way == Way::write) return;
  const auto* const first = static_cast<const std::byte*>(pointer);
  for (std::size_t done = 0; done < bytes; done += sizeof(Load::values)) {
    Load& load = recent_loads.emplace_back(Load{first + done, std::min(bytes - done, sizeof(Load::values)), {}, code});
    std::copy_n(load.address, load.bytes, load.values.begin());
  }
}

}  // namespace

void find_hidden_stores(Thread& thread) {
  for (const Load& load : recent_loads) {
    if (std::memcmp(load.address, load.values.data(), load.bytes) == 0) continue;
    for (std::size_t i = 0; i < load.bytes; ++i) {
      if (load.address[i] != load.values.at(i)) thread.touch(load.address + i, 1, Way::write, load.code);
    }
  }
  recent_loads.clear();
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define TILEWEFT_HOOK(name, bytes, way, ...)                                     \
  void __asan_##name##_noabort(const void* pointer __VA_OPT__(, ) __VA_ARGS__) { \
    see(pointer, bytes, way, __builtin_return_address(0));                       \
  }
#define TILEWEFT_HOOKS(bytes)                    \
  TILEWEFT_HOOK(load##bytes, bytes, Way::read, ) \
  TILEWEFT_HOOK(store##bytes, bytes, Way::write, )
extern "C" {
TILEWEFT_HOOKS(1)
TILEWEFT_HOOKS(2)
TILEWEFT_HOOKS(4)
TILEWEFT_HOOKS(8)
TILEWEFT_HOOKS(16)
TILEWEFT_HOOK(loadN, count, Way::read, std::size_t count)
TILEWEFT_HOOK(storeN, count, Way::write, std::size_t count)
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char* /*module*/) {}
void __asan_after_dynamic_init() {}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace tileweft::emulator
