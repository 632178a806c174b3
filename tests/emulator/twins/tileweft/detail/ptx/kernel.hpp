#pragma once

#include "tests/emulator/machine.hpp"
#include "tileweft/detail/host_device.hpp"

// This folder comes first on the include path, so each of its headers stands in for the one of the same name in
// include/tileweft/detail/ptx, which says what the functions do.

#define TILEWEFT_DEVICE inline

namespace tileweft::detail::ptx {

using emulator::Site;

template <class Kernel>
void enter(const void* params, void* shared) {
  Kernel::run(*static_cast<const Kernel::Params*>(params), *static_cast<Kernel::Shared*>(shared));
}

template <class Kernel>
const void* entry_point() {
  return reinterpret_cast<const void*>(&enter<Kernel>);
}

inline const void* handle_of(const void* entry) { return entry; }

constexpr bool may_use_wgmma = true;
constexpr bool may_use_async_copy = true;

inline std::uint32_t shared_address(const void* pointer) {
  const emulator::Block& block = emulator::running()->block;
  const std::uint32_t in_cluster = block.in_cluster();
  return in_cluster << 24U | (emulator::SharedMemory::base_address + block.shared.offset_of(pointer));
}

}  // namespace tileweft::detail::ptx
