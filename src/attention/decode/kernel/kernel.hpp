#pragma once

#include "attention/decode/kernel/consumer.hpp"
#include "attention/decode/kernel/item.hpp"
#include "attention/decode/kernel/loader.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::attention {

/// Split-KV attention for a few queries, which is bound by reading the KV cache. The loaders fetch the cache row by
/// row, so that pages of any size cost the same, and run ahead into the next item while the consumers finish the
/// current one.
///
/// The first warps are the consumers. The rest are the loaders, which take KV blocks round-robin. An item that is split
/// between thread blocks is finished by `DecodeMergeKernel`.
template <DecodeForm Form, Half Type, class Epilogue>
struct DecodeKernel {
  using Params = Epilogue::Params;
  using Shared = DecodeBuffers<Form>;

  static constexpr int threads = (Form.consumers + Form.loaders) * warp_size;
  static constexpr int blocks_per_sm = 1;
  static constexpr int register_limit =
      Form.merges_beside() ? (65536 - DecodeForm::merge_threads * Form.merge_registers()) / threads / 8 * 8 : 0;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    // Each lane of a loader arrives on a full barrier for its `cp.async` copies, and one lane again for ordinary
    // stores.
    if (warp == 0 && ptx::elect_one()) shared.ring.init(warp_size + 1, 1 << params.layout.tile_bits);
    if (warp == 1) Loader::prefetch_list(params.cache.lengths);
    if (warp == 2) Loader::prefetch_list(params.cache.table);
    params.cache.is_constant ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();

    SplitFinder finder(params);
    KvSplit split{};
    bool has_split = finder.next(split);
    ptx::sync_block();

    const auto for_each_split = [&](const auto& action) {
      for (unsigned kv_block = 0; has_split; has_split = finder.next(split)) {
        action(kv_block);
        kv_block += split.steps << params.layout.head_bits;
      }
    };
    if (warp >= Form.consumers) {
      if constexpr (moves_registers) ptx::shrink_registers<loader_registers>();
      for_each_split([&](unsigned kv_block) { Loader::load(params, shared, split, kv_block, warp - Form.consumers); });
      if constexpr (!Form.merges_beside()) {
        if (warp == Form.consumers) find_shared_splits(params, params.shared_splits[ptx::block_index()]);
      }
      ptx::wait_for_copies();
    } else {
      if constexpr (moves_registers) ptx::grow_registers<consumer_registers>();
      if (params.cache.is_constant && has_split) {
        Loader::prefetch_kv_blocks(params, split, warp);
        if (warp == Form.consumers - 1) Consumer::prefetch_queries(params, split);
      }
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
      Epilogue epilogue(params);
      epilogue.open();
      for_each_split([&](unsigned kv_block) {
        Consumer(params, shared, warp, split).run(kv_block);
        merge_consumers(params, shared, split, epilogue);
      });
    }
  }

 private:
  using Loader = DecodeLoader<Form>;
  using Consumer = DecodeConsumer<Form, Type>;

  /// Under `register_limit`, eight consumers need some of the loaders' registers.
  static constexpr bool moves_registers = register_limit > 0 && Form.consumers == 8;
  static constexpr int loader_registers = 72;
  static constexpr int consumer_registers = register_limit + (register_limit - loader_registers) / 2;

  /// Called by all consumers: merges their buffers in order. The result goes to the epilogue if the block has the whole
  /// item, and otherwise to the workspace.
  TILEWEFT_DEVICE static void merge_consumers(const DecodeParams& params, Shared& shared, const KvSplit& split,
                                              Epilogue& epilogue) {
    constexpr int consumer_threads = Form.consumers * warp_size;
    constexpr int quads = ItemResults<Form>::line_quads;
    constexpr int buffer_floats = sizeof(typename Shared::WarpBuffer) / sizeof(float);
    const DecodeLayout& layout = params.layout;
    const ItemResults<Form> results(params, split);
    const unsigned thread = ptx::thread_index();
    const int column = thread % quads * 4;
    ptx::sync_named(1, consumer_threads);
    if (results.parts() == 1) epilogue.prepare();
    TILEWEFT_NO_UNROLL
    for (int number = thread / quads; number < layout.slot_rows(); number += consumer_threads / quads) {
      const auto line = results.line(number);
      if (!results.has(line)) continue;
      const auto* const warp_buffers = shared.warp_buffers_for(line.head, line.row / DecodeForm::tile_rows, layout);
      const Partial partial = Partial::merge_rows<Form.consumers, buffer_floats>(
          Shared::sharers(layout), params.setting.scores.factor,
          warp_buffers->partials[line.row % DecodeForm::tile_rows].data(), Form.size, column);
      results.parts() == 1 ? epilogue.write(partial, epilogue.target_of(results.in_output(line, column)))
                           : partial.store(results.in_slot(line, results.own_part()), Form.size, column);
    }
    ptx::sync_named(1, consumer_threads);
  }
};

}  // namespace tileweft::detail::attention
