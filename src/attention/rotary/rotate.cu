#include "attention/rotary/head.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::attention {
namespace {

/// The `element` of `LaneColumns` for a row of `source`.
TILEWEFT_DEVICE auto elements_of(const RowSource& source, const std::byte* row) {
  return [stride = source.column_stride, elements = reinterpret_cast<std::uint16_t*>(const_cast<std::byte*>(row))](
             unsigned column) -> std::uint16_t& { return elements[column * stride]; };
}

/// A block takes a token at a time, and its warps take that token's groups of heads in turn.
template <Half Type, int Size>
struct Rotate : StreamingKernel {
  using Params = RotateParams;
  struct Shared {};
  static constexpr int blocks_per_sm = Size > 128 ? 2 : StreamingKernel::blocks_per_sm;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int first_key_group = Params::groups_of(params.q);
    const int first_value_group = first_key_group + Params::groups_of(params.k);
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    int sequence = ptx::block_index() / params.tokens;
    TILEWEFT_NO_UNROLL
    for (int token = ptx::block_index() % params.tokens; sequence < params.sequences;) {
      TILEWEFT_NO_UNROLL
      for (int group = ptx::thread_index() / warp_size; group < params.groups(); group += threads / warp_size) {
        const bool is_query = group < first_key_group;
        const bool is_key = group < first_value_group;
        const HeadSet& cached = is_key ? params.k : params.v;
        const int first_cached = is_key ? first_key_group : first_value_group;
        take(params, is_query ? params.q : cached, sequence, token,
             (group - (is_query ? 0 : first_cached)) * Params::group_heads);
      }
      token += ptx::block_count();
      sequence += token / params.tokens;
      token %= params.tokens;
    }
  }

 private:
  TILEWEFT_DEVICE static void take(const Params& params, const HeadSet& set, int sequence, int token, int first_head) {
    const LaneColumns<Size> own(params.angles, ptx::lane_index(), set.from.columns);
    const int count = set.heads - first_head;
    std::byte* const source = set.from.row(sequence, first_head, token);
    std::array<typename LaneColumns<Size>::Bits, Params::group_heads> heads;
    TILEWEFT_UNROLL
    for (int i = 0; i < Params::group_heads; ++i)
      heads[i] = own.load(elements_of(set.from, source + std::min(i, count - 1) * set.from.head_bytes));
    if (set.turns) {
      const HeadRotation<Type, Size> rotation(own, set.norm, sequence, token);
      TILEWEFT_UNROLL
      for (int i = 0; i < Params::group_heads; ++i) rotation.apply(heads[i]);
    }
    std::byte* const target = params.target(set, sequence, token);
    TILEWEFT_UNROLL
    for (int i = 0; i < Params::group_heads; ++i) {
      if (i < count && target != nullptr)
        own.store(heads[i], elements_of(set.to, target + (first_head + i) * set.to.head_bytes));
    }
    ptx::sync_warp();
  }
};

template <Half Type, int Size>
Kernel describe_rotate() {
  return describe<Rotate<Type, Size>>(RotateParams::kernel(Type, Size));
}

const KernelTable table{describe_rotate<Half::f16, 128>(), describe_rotate<Half::bf16, 128>(),
                        describe_rotate<Half::f16, 256>(), describe_rotate<Half::bf16, 256>()};

}  // namespace
}  // namespace tileweft::detail::attention
