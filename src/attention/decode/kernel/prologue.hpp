#pragma once

#include "attention/decode/kernel/buffers.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::attention {

/// A KV block whose copies a loader has started.
template <DecodeForm Form>
struct LoadingBlock {
  DecodeBuffers<Form>::KvBlock& tiles;
  int first_key;
  int head;
  /// The rows in the cache of this lane's key. They are null if there is no such key or page.
  const std::byte* key_row;
  const std::byte* value_row;
};

/// The decode kernel's prologue brings in the queries, and may change them and the keys on the way. This one changes
/// nothing. Its functions are warp-wide.
template <class KernelParams>
struct NoPrologue {
  using Params = KernelParams;
  /// Whether the kernel does the PDL wait before it copies keys or calls these functions. Otherwise they must.
  static constexpr bool needs_wait = true;

  /// Fills a consumer's tile, and calls its `set_up` once. Lane i passes the address of row i, or null.
  TILEWEFT_DEVICE static void load_queries(const Params& params, const KvSplit& /*split*/, auto& tile,
                                           const std::byte* row, const auto& set_up) {
    tile.template gather<DecodeForm::tile_rows>(0, params.q, row);
    set_up();
    ptx::wait_for_copies();
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE static void after_copies(const Params& /*params*/, const KvSplit& /*split*/, const auto& /*block*/) {}
};

}  // namespace tileweft::detail::attention
