#pragma once

#include "gemm/w4a16/kernel/epilogue.hpp"
#include "gemm/w4a16/kernel/ring.hpp"
#include "tileweft/detail/ptx/wgmma.hpp"

namespace tileweft::detail::w4a16 {

template <int Tokens>
struct FullWidth {
  TILEWEFT_DEVICE void operator()(const auto& action) const { action.template operator()<Tokens>(); }
};

/// Hopper's mainloop, for one or more `steps`. A wide tile dequantises half of a step's fragments while the other half
/// is in the tensor cores. A narrow tile is bound by a warp's time per step, which is shortest with one batch of
/// `wgmma`. No `wgmma` is in flight between iterations, or ptxas would reserve its registers through the whole kernel,
/// once for every weight layout.
///
/// Once a stage is full, `read(stage)` must have `reader` read it. `release(stage)` is warp-wide.
/// `with_width` chooses how many of the tile's tokens are multiplied, whose sums come first in the accumulator.
template <Half Type, W4Form Form, class Scheduler, class WithWidth = FullWidth<Form.tokens>>
TILEWEFT_DEVICE void multiply_steps(WarpAccumulator<Form.tokens>& accumulator, auto& reader,
                                    W4Ring<Form, Scheduler>& shared, const int& stages,
                                    typename W4Ring<Form, Scheduler>::Cursor& cursor, int steps, const auto& stagger,
                                    const auto& read, const auto& release, const WithWidth& with_width = {}) {
  constexpr int batches = Form.tokens > 64 ? 2 : 1;
  constexpr int batch_slices = quant::WeightTile::slices / batches;
  std::array<Fragment, quant::WeightTile::slices> fragments{};

  const auto read_stage = [&] {
    shared.pipeline.wait_until_full(cursor);
    read(cursor.stage);
  };
  const auto make = [&](int batch) {
    TILEWEFT_UNROLL
    for (int slice = batch * batch_slices; slice < (batch + 1) * batch_slices; ++slice) {
      fragments[slice] = reader.fragment(slice);
      ptx::pin(fragments[slice]);
    }
  };
  const auto issue = [&](int batch, const auto& x) {
    with_width([&]<int Width>() {
      ptx::wgmma_fence();
      TILEWEFT_UNROLL
      for (int slice = batch * batch_slices; slice < (batch + 1) * batch_slices; ++slice)
        ptx::wgmma<Width, Type, Major::k>(reinterpret_cast<WarpAccumulator<Width>&>(accumulator), fragments[slice],
                                          x.descriptor(0, slice / 4 * int{sizeof x} + slice % 4 * 32, 0), true);
      ptx::wgmma_commit();
    });
  };

  read_stage();
  ptx::sync_warp();  // One lane releases a stage for all. Later reads are followed by the barrier in `release`.
  make(0);
  ptx::pin(accumulator);
  TILEWEFT_NO_UNROLL
  for (int left = steps; left > 0; --left) {
    const int stage = cursor.stage;
    cursor.advance(stages);
    stagger.before_step(left);
    issue(0, *shared.x(stage));
    if constexpr (batches == 2) make(1);
    if (left > 1) read_stage();
    if constexpr (batches == 2) {
      ptx::wgmma_wait<0>();
      issue(1, *shared.x(stage));
      if (left == 1) stagger.after_last_step();
      make(0);
    }
    ptx::wgmma_wait<0>();
    release(stage);
    if (batches == 1 && left > 1) make(0);
  }
  ptx::pin(accumulator);
}

}  // namespace tileweft::detail::w4a16
