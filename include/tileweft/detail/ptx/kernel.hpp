#pragma once

#include <cstddef>
#include <cstdint>

#include "tileweft/detail/hardware_types.hpp"
#include "tileweft/detail/host_device.hpp"

// How a kernel is entered, and how its code is marked.

#define TILEWEFT_DEVICE __device__ __forceinline__

// The architecture that is being compiled for. Wrappers use it to pick a fallback for an instruction that older
// architectures lack.
#ifdef __CUDA_ARCH__
#define TILEWEFT_ARCHITECTURE (__CUDA_ARCH__ / 10)
#else
#define TILEWEFT_ARCHITECTURE 90
#endif

namespace tileweft::detail::ptx {

/// Hints for L2, as `createpolicy.fractional` encodes them on Hopper. ptxas does not fold that instruction, and a loop
/// of loads would work it out again for each.
inline constexpr std::uint64_t evict_normal = 0x1000'0000'0000'0000;
inline constexpr std::uint64_t evict_first = 0x12F0'0000'0000'0000;

template <class Kernel>
TILEWEFT_DEVICE void run(const typename Kernel::Params& params) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays,bugprone-dynamic-static-initializers): CUDA has no other spelling.
  extern __shared__ __align__(1024) std::byte shared[];
  // The shuffle hides where the address comes from. Otherwise loops would read it anew, slowly, from a special
  // register.
  const std::size_t address = __shfl_sync(~0U, static_cast<std::uint32_t>(__cvta_generic_to_shared(shared)), 0);
  Kernel::run(params, *static_cast<Kernel::Shared*>(__cvta_shared_to_generic(address)));
}

/// A kernel is a struct with `Params`, `Shared`, `threads`, `blocks_per_sm` and `run(params, shared)`.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, Kernel::blocks_per_sm)
    enter(const __grid_constant__ typename Kernel::Params params) {
  run<Kernel>(params);
}

/// The entry of a kernel whose `register_limit` is above 0. Its threads start with that many registers, which leaves
/// the rest of the SM's to another kernel.
template <class Kernel>
__global__ void __maxnreg__(Kernel::register_limit)
    enter_limited(const __grid_constant__ typename Kernel::Params params) {
  run<Kernel>(params);
}

/// What the driver launches.
template <class Kernel>
const void* entry_point() {
  if constexpr (requires { requires Kernel::register_limit > 0; }) {
    return reinterpret_cast<const void*>(&enter_limited<Kernel>);
  } else {
    return reinterpret_cast<const void*>(&enter<Kernel>);
  }
}

/// Turns an entry point into a handle that another copy of the CUDA runtime can launch, or null if it has no code.
inline const void* handle_of(const void* entry) {
  cudaKernel_t handle = nullptr;
  return cudaGetKernel(&handle, entry) == cudaSuccess ? handle : nullptr;
}

/// What the architecture that is being compiled for allows. Host code sees everything.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool may_use_wgmma = false;
#else
constexpr bool may_use_wgmma = true;
#endif
constexpr bool may_use_async_copy = TILEWEFT_ARCHITECTURE >= 80;

/// The address by which instructions name an object in this block's shared memory.
TILEWEFT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace tileweft::detail::ptx
