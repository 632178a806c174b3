#include "attention/decode/kernel/epilogue.hpp"
#include "attention/decode/kernel/kernel.hpp"
#include "attention/rotary/decode_params.hpp"
#include "attention/rotary/head.hpp"
#include "kernels/describe.hpp"
#include "kernels/tile/accumulator.hpp"

namespace tileweft::detail::attention {
namespace {

/// Rotates the queries on their way to shared memory. The loader that copies a sequence's last KV block puts the new
/// key and value in that block, and in the cache. Only the new token waits for the previous kernel: the angles and the
/// earlier keys are loaded meanwhile.
template <DecodeForm Form, Half Type>
struct RotaryPrologue {
  using Params = RotaryDecodeParams;
  using Own = LaneColumns<Form.size>;
  using Rotation = HeadRotation<Type, Form.size>;
  static constexpr bool needs_wait = false;

  TILEWEFT_DEVICE static void load_queries(const Params& params, const KvSplit& split, auto& tile, const std::byte* row,
                                           const auto& set_up) {
    constexpr int rows_at_once = 4;
    const RowSource& q = params.q;
    const Own own(params.angles, opaque_lane(), q.columns);
    const Rotation rotation(own, params.q_norm, split.sequence, 0);
    const std::byte* head = warp::pointer_of_lane(row, 0);
    tile.template gather<DecodeForm::tile_rows>(0, q, nullptr);
    ptx::wait_for_copies();
    ptx::sync_warp();
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < params.layout.shape.rows; first += rows_at_once) {
      std::array<typename Own::Bits, rows_at_once> heads;
      TILEWEFT_UNROLL
      for (int i = 0; i < rows_at_once; ++i) {  // Rows past the last repeat it, and are never stored.
        heads[i] = own.load(elements_at(head));
        if (first + i + 1 < params.layout.shape.rows) head += q.head_bytes;
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < rows_at_once; ++i) {
        rotation.apply(heads[i]);
        own.store(heads[i], elements_in(&tile, DecodeForm::tile_rows, first + i));
      }
    }
    set_up();  // Any earlier, its results would not fit in registers.
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE static void after_copies(const Params& params, const KvSplit& split,
                                           const LoadingBlock<Form>& block) {
    const int row = params.cache.lengths.at(0, split.sequence) - block.first_key;
    if (row < 0 || row >= DecodeForm::step_keys) return;
    const std::byte* const key_row = warp::pointer_of_lane(block.key_row, row);
    const std::byte* const value_row = warp::pointer_of_lane(block.value_row, row);
    if (key_row == nullptr) return;
    const Own own(params.angles, opaque_lane(), params.new_k.columns);
    const Own own_values(params.angles, opaque_lane(), params.new_v.columns);
    const Rotation rotation(own, params.k_norm, split.sequence, 0);
    ptx::wait_for_earlier_kernel();
    auto key = own.load(elements_at(params.new_k.row(split.sequence, block.head, 0)));
    const auto value = own_values.load(elements_at(params.new_v.row(split.sequence, block.head, 0)));
    rotation.apply(key);
    ptx::wait_for_copies();  // They have read the row's old contents.
    ptx::sync_warp();
    own.store(key, elements_in(&block.tiles.keys, DecodeForm::step_keys, row));
    own_values.store(value, elements_in(&block.tiles.values, DecodeForm::step_keys, row));
    own.store(key, elements_at(key_row));
    own_values.store(value, elements_at(value_row));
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
