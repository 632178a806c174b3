#pragma once

#include "attention/kv_cache/cache.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::attention {

/// Warp-wide: whether the page table has a valid page for each of a sequence's `keys`.
TILEWEFT_DEVICE bool has_pages(const Cache& cache, int sequence, Range keys) {
  const Range entries = cache.entries(keys);
  int missing = 0;
  for (int entry = static_cast<int>(entries.begin) + ptx::lane_index(); entry < entries.end; entry += warp_size)
    missing += cache.has_page(cache.page(sequence, entry)) ? 0 : 1;
  ptx::sync_warp();
  return ptx::all_lanes(missing == 0);
}

}  // namespace tileweft::detail::attention
