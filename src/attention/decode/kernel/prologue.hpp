#pragma once

#include "attention/decode/params.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::attention {

/// The decode kernel's prologue may change the queries and the cache as they are read. This one does neither. Both
/// functions are warp-wide.
template <class KernelParams>
struct NoPrologue {
  using Params = KernelParams;

  /// Returns once a consumer may read the tile of queries that it has started to copy. It calls the
  /// consumer's `set_up` once.
  TILEWEFT_DEVICE static void await_queries(const Params& /*params*/, const KvSplit& /*split*/, auto& /*tile*/,
                                            const auto& set_up) {
    set_up();
    ptx::wait_for_copies();
    ptx::sync_warp();
  }

  /// Takes the arguments of the `DecodeLoader::load` that follows it, and may come before the PDL wait.
  TILEWEFT_DEVICE static void before_loading(const Params& /*params*/, const KvSplit& /*split*/,
                                             unsigned /*first_kv_block*/, int /*loader*/) {}
};

}  // namespace tileweft::detail::attention
