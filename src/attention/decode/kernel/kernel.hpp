#pragma once

#include "attention/decode/kernel/consumer.hpp"
#include "attention/decode/kernel/loader.hpp"
#include "attention/decode/kernel/prologue.hpp"
#include "attention/decode/kernel/scheduler.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::attention {

/// Split-KV attention for a few queries, which is bound by reading the KV cache. The loaders fetch the cache row by
/// row, so that pages of any size cost the same, and run ahead into the next item while the consumers finish the
/// current one.
///
/// The first warps are the consumers. The rest are the loaders, which take KV blocks round-robin. An item that is split
/// between thread blocks is finished by `DecodeMergeKernel`.
template <DecodeForm Form, Half Type, class Epilogue, class Prologue = NoPrologue<typename Epilogue::Params>>
struct DecodeKernel {
  using Params = Prologue::Params;
  using Shared = DecodeBuffers<Form>;

  static constexpr int threads = (Form.consumers + Form.loaders) * warp_size;
  static constexpr int blocks_per_sm = 1;
  static constexpr int register_limit =
      Form.merges_beside() ? (65536 - DecodeForm::merge_threads * Form.merge_registers()) / threads / 8 * 8 : 0;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    // Each lane of a loader arrives on a full barrier for its `cp.async` copies, and one lane again for ordinary
    // stores.
    if (warp == 0 && ptx::elect_one())
      shared.ring.init(warp_size + 1, Form.mixes ? Form.consumers : 1 << params.layout.shape.tile_bits);
    prefetch_lists(params, warp);
    params.cache.is_constant ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();

    SplitFinder<Form> finder(params, ptx::block_index());
    KvSplit split{};
    bool has_split = finder.next(split);
    ptx::sync_block();

    const auto for_each_split = [&](const auto& action) {
      for (unsigned kv_block = 0; has_split; has_split = finder.next(split)) {
        action(kv_block);
        kv_block += Item<Form>(params, split).kv_blocks();
      }
    };
    if (warp >= Form.consumers) {
      if constexpr (moves_registers) ptx::shrink_registers<loader_registers>();
      for_each_split([&](unsigned kv_block) {
        Loader::template load<Prologue>(params, shared, split, kv_block, warp - Form.consumers);
      });
      if constexpr (!Form.merges_beside()) {
        if (warp == Form.consumers)
          find_shared_splits<Form>(params, ptx::block_index(), params.shared_splits[ptx::block_index()]);
      }
      ptx::wait_for_copies();
    } else {
      if constexpr (moves_registers) ptx::grow_registers<consumer_registers>();
      start_consumer(params, split, has_split, warp);
      if constexpr (Form.mixes) publish_verdict(params, finder);
      Epilogue epilogue(params);
      epilogue.open();
      for_each_split([&](unsigned kv_block) {
        consume(params, shared, warp, split, kv_block);
        merge_consumers(params, shared, split, epilogue);
      });
    }
  }

 private:
  using Loader = DecodeLoader<Form>;

  /// Under `register_limit`, the consumers need some of the loaders' registers.
  static constexpr bool moves_registers = register_limit > 0;
  static constexpr int loader_registers = Form.consumers == 8 ? 72 : register_limit - 16;
  static constexpr int consumer_registers =
      register_limit + (register_limit - loader_registers) * Form.loaders / Form.consumers;

  TILEWEFT_DEVICE static Integers query_starts(const Side& queries) {
    return {queries.starts, 1, queries.start_count, 0, queries.start_stride};
  }

  TILEWEFT_DEVICE static void prefetch_lists(const Params& params, int warp) {
    if (warp == 1) Loader::prefetch_list(params.cache.lengths);
    if (warp == 2) Loader::prefetch_list(params.cache.table);
    if (Form.mixes && warp == 3) Loader::prefetch_list(query_starts(params.setting.queries));
  }

  TILEWEFT_DEVICE static void prefetch_split(const Params& params, const KvSplit& split, int warp) {
    // Loaders that need not wait are already filling the ring.
    Loader::prefetch_kv_blocks(params, split, warp, Prologue::needs_wait ? 0 : Form.stages);
    if (Prologue::needs_wait && warp == Form.consumers - 1) Loader::prefetch_queries(params, split);
  }

  TILEWEFT_DEVICE static void start_consumer(const Params& params, const KvSplit& split, bool has_split, int warp) {
    if (params.cache.is_constant && has_split) prefetch_split(params, split, warp);
    if (Prologue::needs_wait || !has_split) {
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }
  }

  TILEWEFT_DEVICE static void publish_verdict(const Params& params, const SplitFinder<Form>& finder) {
    if (params.division.verdict != nullptr && ptx::block_index() == 0 && ptx::thread_index() == 0)
      *params.division.verdict = finder.sequences().verdict();
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, int warp, const KvSplit& split,
                                      unsigned kv_block) {
    const auto load_queries = [&](auto& tile, const std::byte* row, const auto& set_up) {
      Prologue::load_queries(params, split, tile, row, set_up);
    };
    if constexpr (Form.has_wgmma()) {
      if (1 << split.shape.tile_bits >= warps_per_warpgroup)
        return DecodeConsumer<Form, WarpgroupProducts<Form, Type>>(params, shared, warp, split)
            .run(kv_block, load_queries);
    }
    DecodeConsumer<Form, WarpProducts<Form, Type>>(params, shared, warp, split).run(kv_block, load_queries);
  }

  /// Called by all consumers: merges their buffers in order. The result goes to the epilogue if the block has the whole
  /// item, and otherwise to the workspace.
  TILEWEFT_DEVICE static void merge_consumers(const DecodeParams& params, Shared& shared, const KvSplit& split,
                                              Epilogue& epilogue) {
    constexpr int consumer_threads = Form.consumers * warp_size;
    constexpr int buffer_floats = sizeof(typename Shared::WarpBuffer) / sizeof(float);
    const Item<Form> item(params, split);
    const ItemShape& shape = item.shape();
    // A thread keeps to one line where it can, since a line's factors and addresses cost more than a quad. But at least
    // four threads share a line, so that they store whole 32-byte sectors.
    constexpr int all_bits = std::countr_zero(unsigned{consumer_threads});
    constexpr int quad_bits = std::countr_zero(unsigned{Item<Form>::line_quads});
    const int thread_bits = std::min(std::max(all_bits - shape.row_bits - shape.head_bits, 2), int{quad_bits});
    const int thread = ptx::thread_index();
    const int step = 4 << thread_bits;
    const int first_column = 4 * thread & (step - 1);
    ptx::sync_named(1, consumer_threads);
    if (item.parts() == 1) epilogue.prepare();
    TILEWEFT_NO_UNROLL
    for (int number = thread >> thread_bits; number < shape.lines(); number += consumer_threads >> thread_bits) {
      const auto line = item.line(number);
      if (!item.has(line)) continue;
      const auto* const buffers = shared.warp_buffers_for(line.head, line.row / DecodeForm::tile_rows, shape);
      const MergedRow<Form.consumers, buffer_floats> row(Shared::sharers(shape), params.setting.scores.factor,
                                                         buffers->partials[line.row % DecodeForm::tile_rows].data(),
                                                         Form.size);
      if (item.parts() == 1) {
        epilogue.write_quads(row, item.quad_of(line, first_column), step);
        continue;
      }
      float* const slot = item.in_slot(number, item.part_of(ptx::block_index()));
      TILEWEFT_NO_UNROLL
      for (int column = first_column; column < Form.size; column += step) row.at(column).store(slot, Form.size, column);
    }
    ptx::sync_named(1, consumer_threads);
  }
};

}  // namespace tileweft::detail::attention
