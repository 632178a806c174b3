#pragma once

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

#include "runtime/driver/tier.hpp"

namespace tileweft::detail {

/// A compiled kernel and what it takes to launch.
struct Kernel {
  std::string name;
  const void* entry;
  int threads;
  int blocks_per_sm;
  std::size_t shared_bytes;
  std::size_t params_bytes;
  Tiers tiers;
  /// Whether `entry` is a `cudaKernel_t`, as it is for a kernel in a user's program, which has its own CUDA runtime.
  bool is_handle = false;
};

/// The blocks of one launch.
struct Grid {
  int blocks;
  int cluster_blocks = 0;  ///< 0 for a kernel that uses no cluster instructions.
  /// Programmatic dependent launch (PDL): the kernel may start before the previous kernel in its stream has ended, and
  /// must call `wait_for_earlier_kernel`.
  bool dependent = false;
  /// If not 0, a block takes only so much of the kernel's shared memory, which can leave room for the next kernel.
  int shared_bytes = 0;
};

/// Each kernel file lists its kernels in one static `KernelTable`. Plans find them by name, and `info` and
/// preloading see them all; a file that is not linked is simply not listed.
struct KernelTable {
  KernelTable(std::initializer_list<Kernel> kernels);
};

const std::map<std::string, Kernel, std::less<>>& all_kernels();
const Kernel& find_kernel(std::string_view name);

}  // namespace tileweft::detail
