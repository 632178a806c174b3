#pragma once

#include <string>

#include "runtime/driver/kernel_table.hpp"
#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail {

/// Instantiates a kernel, and returns its entry for a `KernelTable`.
template <class Definition>
Kernel describe(const std::string& name, Tiers tiers = {Tier::sm80, Tier::sm90}) {
  return {.name = name,
          .entry = ptx::entry_point<Definition>(),
          .threads = Definition::threads,
          .blocks_per_sm = Definition::blocks_per_sm,
          .shared_bytes = sizeof(typename Definition::Shared),
          .params_bytes = sizeof(typename Definition::Params),
          .tiers = tiers};
}

}  // namespace tileweft::detail
