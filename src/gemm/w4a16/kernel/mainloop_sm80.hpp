#pragma once

#include "gemm/w4a16/kernel/epilogue.hpp"
#include "gemm/w4a16/kernel/ring.hpp"
#include "kernels/tile/fragments.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"

// The portable tier's way to load and multiply weight tiles.

namespace tileweft::detail::w4a16 {

/// Warp-wide: starts copying a weight tile of so many bytes.
TILEWEFT_DEVICE void copy_weight_tile(std::byte* to, const std::byte* from, int bytes) {
  constexpr int sweep = warp_size * sizeof(Vector);
  const int own = ptx::lane_index() * int{sizeof(Vector)};
  const auto copy = [&](int at) { ptx::copy_async(*reinterpret_cast<Vector*>(to + own + at), from + own + at, true); };
  TILEWEFT_UNROLL
  for (int at = 0; at < quant::WeightTile::code_bytes; at += sweep) copy(at);
  TILEWEFT_NO_UNROLL
  for (int at = quant::WeightTile::code_bytes; at + own < bytes; at += sweep) copy(at);
}

template <Half Type, W4Form Form, class Scheduler>
TILEWEFT_DEVICE void multiply_portably(WarpAccumulator<Form.tokens>& accumulator, auto& reader, const auto& params,
                                       W4Ring<Form, Scheduler>& shared,
                                       typename W4Ring<Form, Scheduler>::Cursor& cursor, int steps) {
  TILEWEFT_NO_UNROLL
  for (int left = steps; left > 0; --left, cursor.advance(params.stages)) {
    shared.pipeline.wait_until_full(cursor);
    ptx::sync_warp();
    reader.read(shared.weight_tile(params, cursor.stage));
    const auto* const x = shared.x(cursor.stage);
    TILEWEFT_UNROLL
    for (int slice = 0; slice < quant::WeightTile::slices; ++slice) {
      const Fragment weights = reader.fragment(slice);
      TILEWEFT_UNROLL
      for (int token = 0; token < Form.tokens; token += 16)
        mma_wide<Type>(&accumulator[token / 2], weights,
                       load_fragment<Factor::second>(x[slice / 4], 0, token, slice % 4));
    }
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::arrive(shared.pipeline.empty[cursor.stage]);
  }
  ptx::sync_warp();
}

}  // namespace tileweft::detail::w4a16
