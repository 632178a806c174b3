#pragma once

#include <bit>
#include <source_location>

#include "tileweft/detail/hardware_types.hpp"
#include "tileweft/detail/host_device.hpp"

// This folder comes first on the include path, so each of its headers stands in for the one of the same name in
// include/tileweft/detail/ptx, which says what the functions do. ../instructions defines them, without the
// instrumentation that kernels have.

#define TILEWEFT_DEVICE inline

namespace tileweft::detail::ptx {

/// The line of the kernel that called an instruction.
using Site = std::source_location;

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

std::uint32_t shared_address(const void* pointer);

}  // namespace tileweft::detail::ptx
