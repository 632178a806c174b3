#include "attention/decode/kernel/epilogue.hpp"
#include "attention/decode/kernel/kernel.hpp"
#include "attention/rotary/decode_params.hpp"
#include "attention/rotary/head.hpp"
#include "kernels/describe.hpp"
#include "kernels/tile/accumulator.hpp"

namespace tileweft::detail::attention {
namespace {

/// Rotates the queries in shared memory while the first keys are on their way. The loader that will copy a
/// sequence's last key first writes that key and its value to the cache.
template <DecodeForm Form, Half Type>
struct RotaryPrologue {
  using Params = RotaryDecodeParams;
  using Own = LaneColumns<Form.size>;
  using Rotation = HeadRotation<Type, Form.size>;

  TILEWEFT_DEVICE static void await_queries(const Params& params, const KvSplit& split, auto& tile,
                                            const auto& set_up) {
    constexpr int panel = line_bytes / 2;
    const Own own{params.angles, opaque_lane()};
    const Rotation rotation(own, params.q_norm, split.sequence, 0);
    ptx::wait_for_copies();
    ptx::sync_warp();
    TILEWEFT_NO_UNROLL
    for (int row = 0; row < params.layout.shape.rows; ++row) {
      const auto element = [&](int column) -> std::uint16_t& {
        return tile.storage.template element<std::uint16_t>(column / panel * DecodeForm::tile_rows + row,
                                                            column % panel);
      };
      auto head = own.load(params.q.columns, element);
      rotation.apply(head);
      own.store(head, params.q.columns, element);
    }
    set_up();  // Any earlier, its results would not fit in registers.
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE static void before_loading(const Params& params, const KvSplit& split, unsigned first_kv_block,
                                             int loader) {
    const CachedKeys& cache = params.cache;
    const int last = split.first_key + split.keys - 1;
    // The last step has a KV block for each of the item's heads, and no item has more heads than there are loaders.
    const int head_bits = params.layout.shape.head_bits;
    const auto head_in_item =
        static_cast<int>((loader - first_kv_block - ((split.steps - 1) << head_bits)) % Form.loaders);
    if (split.keys <= 0 || head_in_item >> head_bits > 0 || last != cache.lengths.at(0, split.sequence)) return;
    const int page = cache.page_of(split.sequence, last);
    const int head = split.head + head_in_item;
    const Own own{params.angles, opaque_lane()};
    ptx::wait_for_earlier_kernel();
    auto key = own.load(params.new_k.columns, elements_of(params.new_k, params.new_k.row(split.sequence, head, 0)));
    const auto value =
        own.load(params.new_v.columns, elements_of(params.new_v, params.new_v.row(split.sequence, head, 0)));
    Rotation(own, params.k_norm, split.sequence, 0).apply(key);
    if (cache.has_page(page)) {
      own.store(key, cache.k.columns, elements_of(cache.k, cache.k.row(page, head, cache.row_of(last))));
      own.store(value, cache.v.columns, elements_of(cache.v, cache.v.row(page, head, cache.row_of(last))));
    }
    ptx::sync_warp();
  }
};

template <DecodeForm Form, Half Type>
Kernel describe_rotary_decode() {
  return describe<DecodeKernel<Form, Type, DecodeEpilogue<Form>, RotaryPrologue<Form, Type>>>(
      kernel_name(RotaryDecodeParams::name, Form, Type), {Form.tier});
}

const KernelTable table = []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
  return KernelTable{describe_rotary_decode<decode_forms[I], Half::f16>()...,
                     describe_rotary_decode<decode_forms[I], Half::bf16>()...};
}(std::make_index_sequence<decode_forms.size()>());

}  // namespace
}  // namespace tileweft::detail::attention
