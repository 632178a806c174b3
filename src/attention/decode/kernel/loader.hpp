#pragma once

#include "attention/decode/kernel/buffers.hpp"
#include "attention/decode/kernel/item.hpp"
#include "attention/decode/kernel/prologue.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/tma.hpp"

namespace tileweft::detail::attention {

/// Loads the KV cache into shared memory. Every function is warp-wide.
template <DecodeForm Form>
class DecodeLoader {
 public:
  using Shared = DecodeBuffers<Form>;

  /// Prefetches the lengths or the page table into L2. Each lane of each block takes at most one cache line.
  TILEWEFT_DEVICE static void prefetch_list(const Integers& list) {
    constexpr int per_line = line_bytes / sizeof(int);
    if (list.columns == 0) return;
    const int lines = ceil_div(list.columns, per_line);
    const int own = ptx::lane_index() * ptx::block_count() + ptx::block_index();
    if (own / lines < list.rows)
      ptx::prefetch_line(reinterpret_cast<const std::byte*>(&list.at(own / lines, own % lines * per_line)));
  }

  /// A consumer prefetches one KV block into L2 while the previous kernel ends. The consumers' KV blocks are spaced
  /// apart, so that memory still has work while the SM loads the prefetched ones. They start at `first`.
  TILEWEFT_DEVICE static void prefetch_kv_blocks(const DecodeParams& params, const KvSplit& split, int warp,
                                                 int first) {
    if (warp >= params.layout.early_kv_blocks) return;
    const CachedKeys& cache = params.cache;
    const Item<Form> item(params, split);
    const int laps = item.kv_blocks() / Form.stages;
    const BlockKey own(item.shape(), split, first + warp * std::min(std::max(laps, 1), 3));
    const int page = own.page(cache, split.sequence);
    prefetch_row<Form.size>(cache.k, own.row(cache, cache.k, page));
    prefetch_row<Form.size>(cache.v, own.row(cache, cache.v, page));
    ptx::sync_warp();
  }

  /// Prefetches the queries of the split's first 32 rows into L2.
  TILEWEFT_DEVICE static void prefetch_queries(const DecodeParams& params, const KvSplit& split) {
    prefetch_row<Form.size>(params.q, Item<Form>(params, split).query({0, ptx::lane_index()}));
    ptx::sync_warp();
  }

  /// A loader fills the ring with its KV blocks of the split. It looks up pages one KV block ahead.
  template <class Prologue>
  TILEWEFT_DEVICE static void load(const Prologue::Params& params, Shared& shared, const KvSplit& split,
                                   unsigned first_kv_block, int loader) {
    const CachedKeys& cache = params.cache;
    const Item<Form> item(params, split);
    const auto page_in = [&](int kv_block) {
      return BlockKey(item.shape(), split, kv_block).page(cache, split.sequence);
    };
    int kv_block = (loader - first_kv_block) % Form.loaders;
    int next_page = page_in(kv_block);
    TILEWEFT_NO_UNROLL
    for (; kv_block < item.kv_blocks(); kv_block += Form.loaders) {
      const BlockKey own(item.shape(), split, kv_block);
      const int page = std::exchange(next_page, page_in(kv_block + Form.loaders));
      const std::byte* const keys = own.row(cache, cache.k, page);
      const std::byte* const values = own.row(cache, cache.v, page);
      const auto place = Shared::place_of(first_kv_block + kv_block);
      if constexpr (Prologue::needs_wait) ptx::wait_for_earlier_kernel();
      shared.ring.wait_until_empty(place);
      ptx::sync_warp();
      shared.kv_blocks[place.stage].keys.template gather<warp_size, reads_once>(0, cache.k, keys);
      shared.kv_blocks[place.stage].values.template gather<warp_size, reads_once>(0, cache.v, values);
      Prologue::after_copies(
          params, split,
          LoadingBlock<Form>{shared.kv_blocks[place.stage], own.key - ptx::lane_index(), own.head, keys, values});
      ptx::arrive_after_copies(shared.ring.full[place.stage]);
      if constexpr (Form.has_wgmma()) {
        if (!cache.k.is_aligned || !cache.v.is_aligned) ptx::fence_shared_for_tma();
      }
      const bool lacks_page = !ptx::all_lanes(cache.has_page(page) || !own.exists);
      ptx::sync_warp();
      if (ptx::elect_one()) {
        shared.lacks_page[place.stage] = lacks_page;
        ptx::arrive(shared.ring.full[place.stage]);
      }
      ptx::sync_warp();
    }
  }

 private:
  static constexpr bool reads_once = capabilities_of(Form.tier).has_tma;

  /// The key that a lane looks up: lane i has key i of the KV block.
  struct BlockKey {
    int key;
    int head;
    bool exists;

    TILEWEFT_DEVICE BlockKey(const ItemShape& shape, const KvSplit& split, int kv_block)
        : key(split.first_key + (kv_block >> shape.head_bits) * DecodeForm::step_keys + ptx::lane_index()),
          head(split.head + (kv_block & ((1 << shape.head_bits) - 1))),
          exists(key - split.first_key < split.keys) {}

    [[nodiscard]] TILEWEFT_DEVICE int page(const Cache& cache, int sequence) const {
      return exists ? cache.page_of(sequence, key) : -1;
    }
    [[nodiscard]] TILEWEFT_DEVICE const std::byte* row(const Cache& cache, const RowSource& source, int page) const {
      return cache.has_page(page) ? source.row(page, head, cache.row_of(key)) : nullptr;
    }
  };
};

}  // namespace tileweft::detail::attention
