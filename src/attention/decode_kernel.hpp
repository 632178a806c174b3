#pragma once

#include "attention/decode_combiner.hpp"
#include "attention/decode_consumer.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail {

/// Where a decode's results go on one rank. Every consumer has a sink, and `prepare` and `close` are for all together.
template <DecodeForm Form>
class DecodeSink {
 public:
  using Params = DecodeParams;

  TILEWEFT_DEVICE explicit DecodeSink(const Params& params) : params_(params) {}

  TILEWEFT_DEVICE void prepare() const {}
  TILEWEFT_DEVICE void write(const Partial& partial, const Quad& quad) const {
    partial.finish(params_.setting, params_.o_is_aligned, quad);
  }
  TILEWEFT_DEVICE void close() const {}

 private:
  const Params& params_;
};

/// Attention for a few queries, which is bound by reading the cache. The loaders fetch it row by row, so that pages of
/// any size cost the same, and run ahead into the next item while the consumers end one.
///
/// The first warps are the consumers. The rest are the loaders, which take the slabs in rotation.
template <DecodeForm Form, Half Type, class Sink>
struct DecodeKernel {
  using Params = Sink::Params;
  using Shared = DecodeBuffers<Form>;

  static constexpr int threads = (Form.consumers + Form.loaders) * warp_size;
  static constexpr int blocks_per_sm = 1;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    // A loader's lanes arrive for their copies, and one again for its ordinary stores.
    if (warp == 0 && ptx::elect_one()) shared.ring.init(warp_size + 1, 1 << params.layout.tile_bits);
    if (warp == 1) prefetch_list(params.cache.lengths);
    if (warp == 2) prefetch_list(params.cache.table);
    params.cache.is_constant ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();

    PieceFinder finder(params);
    Piece piece{};
    bool has_piece = finder.next(piece);
    ptx::sync_block();

    const auto for_each_piece = [&](const auto& action) {
      for (unsigned slab = 0; has_piece; has_piece = finder.next(piece)) {
        action(slab);
        slab += piece.steps << params.layout.head_bits;
      }
    };
    if (warp >= Form.consumers) {
      for_each_piece([&](unsigned slab) { load(params, shared, piece, slab, warp - Form.consumers); });
      return ptx::wait_for_copies();
    }
    if (params.cache.is_constant && has_piece) prefetch_slabs(params, piece, warp);
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    Sink sink(params);
    for_each_piece([&](unsigned slab) {
      const DecodeCombiner<Form> combiner(params, shared, piece);
      DecodeConsumer<Form, Type>(params, shared, warp, piece).run(slab);
      combiner.run(sink);
    });
    sink.close();
  }

 private:
  /// Lane i of a warp sees to key i of a slab.
  struct SlabKey {
    int key;
    int head;
    bool exists;

    TILEWEFT_DEVICE SlabKey(const DecodeLayout& layout, const Piece& piece, int slab)
        : key(piece.first_key + (slab >> layout.head_bits) * DecodeForm::step_keys + ptx::lane_index()),
          head(piece.head + (slab & ((1 << layout.head_bits) - 1))),
          exists(key - piece.first_key < piece.keys) {}

    [[nodiscard]] TILEWEFT_DEVICE int page(const Cache& cache, int sequence) const {
      return exists ? cache.page_of(sequence, key) : -1;
    }
    [[nodiscard]] TILEWEFT_DEVICE const std::byte* row(const Cache& cache, const RowSource& source, int page) const {
      return cache.has_page(page) ? source.row(page, head, cache.row_of(key)) : nullptr;
    }
  };

  /// Each lane of each block takes a line, if there are so many.
  TILEWEFT_DEVICE static void prefetch_list(const Integers& list) {
    constexpr int per_line = line_bytes / sizeof(int);
    if (list.columns == 0) return;
    const int lines = ceil_div(list.columns, per_line);
    const int own = ptx::lane_index() * ptx::block_count() + ptx::block_index();
    if (own / lines < list.rows)
      ptx::prefetch_line(reinterpret_cast<const std::byte*>(&list.at(own / lines, own % lines * per_line)));
  }

  TILEWEFT_DEVICE static void prefetch_slabs(const DecodeParams& params, const Piece& piece, int warp) {
    const CachedKeys& cache = params.cache;
    TILEWEFT_NO_UNROLL
    for (int slab = warp; slab < params.layout.early_slabs; slab += Form.consumers) {
      const SlabKey own(params.layout, piece, slab);
      const int page = own.page(cache, piece.sequence);
      const auto prefetch = [&](const RowSource& source) {
        const std::byte* const row = own.row(cache, source, page);
        TILEWEFT_UNROLL
        for (int column = 0; column < Form.size; column += line_bytes / 2) {
          if (row != nullptr && source.is_aligned && column < source.columns) ptx::prefetch_line(row + 2 * column);
        }
      };
      prefetch(cache.k);
      prefetch(cache.v);
    }
    ptx::sync_warp();
  }

  /// It looks up each page a slab ahead.
  TILEWEFT_DEVICE static void load(const DecodeParams& params, Shared& shared, const Piece& piece, unsigned first_slab,
                                   int loader) {
    const CachedKeys& cache = params.cache;
    const auto page_in = [&](int slab) { return SlabKey(params.layout, piece, slab).page(cache, piece.sequence); };
    int slab = (loader - first_slab) % Form.loaders;
    int next_page = page_in(slab);
    TILEWEFT_NO_UNROLL
    for (; slab < piece.steps << params.layout.head_bits; slab += Form.loaders) {
      const SlabKey own(params.layout, piece, slab);
      const int page = std::exchange(next_page, page_in(slab + Form.loaders));
      const std::byte* const keys = own.row(cache, cache.k, page);
      const std::byte* const values = own.row(cache, cache.v, page);
      const auto place = Shared::place_of(first_slab + slab);
      ptx::wait_for_earlier_kernel();
      shared.ring.wait_until_empty(place);
      ptx::sync_warp();
      shared.slabs[place.stage].keys.template gather<warp_size>(0, cache.k, keys);
      shared.slabs[place.stage].values.template gather<warp_size>(0, cache.v, values);
      ptx::arrive_after_copies(shared.ring.full[place.stage]);
      const bool lacks_page = !ptx::all_lanes(cache.has_page(page) || !own.exists);
      ptx::sync_warp();
      if (ptx::elect_one()) {
        shared.lacks_page[place.stage] = lacks_page;
        ptx::arrive(shared.ring.full[place.stage]);
      }
      ptx::sync_warp();
    }
  }
};

template <DecodeForm Form, Half Type, class Sink>
Kernel describe_decode() {
  return describe<DecodeKernel<Form, Type, Sink>>(kernel_name(Sink::Params::name, Form, Type), {Form.tier});
}

/// The kernels of those forms in both types, for one kind of sink.
template <const auto& Forms, template <DecodeForm> class Sink>
KernelTable decode_table() {
  return []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe_decode<Forms[I], Half::f16, Sink<Forms[I]>>()...,
                       describe_decode<Forms[I], Half::bf16, Sink<Forms[I]>>()...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail
