#pragma once

#include "kernels/epilogue/store.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"

namespace tileweft::detail {

/// The split-K epilogue, for a cluster that computes one cluster tile and exits. Each of a tile's accumulators (one per
/// consumer warp) is owned by one of the splits. The other splits send their partial sums to the owner's shared memory,
/// where the matching warp adds them in a fixed order and stores the result. So split-K needs no workspace and no
/// second kernel, and a block exits as soon as its own accumulators are done.
template <int Rows>
class ClusterReduceEpilogue {
 public:
  static constexpr int warps = Rows / Hopper::warp_rows;

  /// A barrier for each warp, which completes when the other splits' partial sums have landed. Each expects one
  /// arrival.
  using Barriers = std::array<Mbarrier, warps>;
  template <int Columns>
  using Inbox = std::array<Vector, accumulators_receivable(Rows, Columns) * Hopper::warp_rows * Columns / 4>;

  /// The strips reuse the memory of the pipeline's stages, since no tile follows.
  template <class KernelShared>
  TILEWEFT_DEVICE ClusterReduceEpilogue(const StoreParams& params, const MainloopParams& mainloop, KernelShared& shared,
                                        int warp)
      : store_(params, reinterpret_cast<Strips&>(shared.ring)[warp]),
        tiling_(mainloop.schedule.tiling),
        splits_(mainloop.schedule.splits),
        received_(shared.config[warp]),
        inbox_(shared.inbox.data()),
        warp_(warp),
        split_(position_of(mainloop).split) {
    static_assert(sizeof(Strips) <= sizeof shared.ring);
  }

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const int owner = warp_ * tiling_.splits / warps;
    if (owner != split_) send(accumulator, owner);
    ptx::sync_named(1, warps * warp_size);  // Other warps may still be reading the stages.
    if (owner != split_) return;
    if (tiling_.splits > 1) receive(accumulator);
    store_.write<true>(accumulator, tile, row);
  }

  TILEWEFT_DEVICE static void finish() { StoreEpilogue<Tier::sm90>::finish(); }

 private:
  using Quad = std::array<float, 4>;

  /// This lane's first vector in the inbox, for partial sum number `term` of this warp's accumulator.
  template <int Columns>
  [[nodiscard]] TILEWEFT_DEVICE Vector* place_of(int term) const {
    const int accumulator = splits_.divide(warp_ * tiling_.splits % warps);  // Its index among its owner's.
    return inbox_ + (accumulator * (tiling_.splits - 1) + term) * (Columns / 8) * warp_size + ptx::lane_index();
  }

  template <int Columns>
  TILEWEFT_DEVICE void send(const Accumulator<Columns>& accumulator, int owner) const {
    Vector* const to = place_of<Columns>(split_ < owner ? split_ : split_ - 1);
    const int block = ptx::block_in_cluster() + (owner - split_) * tiling_.tiles_per_cluster();
    TILEWEFT_UNROLL
    for (int i = 0; i < Columns / 8; ++i) {
      const Quad quad{accumulator.values[4 * i], accumulator.values[4 * i + 1], accumulator.values[4 * i + 2],
                      accumulator.values[4 * i + 3]};
      ptx::store_in_block(to[i * warp_size], std::bit_cast<Vector>(quad), received_, block);
    }
  }

  template <int Columns>
  TILEWEFT_DEVICE void receive(Accumulator<Columns>& accumulator) const {
    const int terms = tiling_.splits - 1;
    if (ptx::elect_one()) ptx::arrive_expecting(received_, terms * warp_size * sizeof accumulator);
    ptx::sync_warp();
    const Vector* from = place_of<Columns>(0);
    ptx::wait(received_, 0);
    TILEWEFT_NO_UNROLL
    for (int term = 0; term < terms; ++term) {
      TILEWEFT_UNROLL
      for (int i = 0; i < Columns / 8; ++i, from += warp_size) {
        const auto quad = std::bit_cast<Quad>(Vector(*from));
        TILEWEFT_UNROLL
        for (int j = 0; j < 4; ++j) accumulator.values[4 * i + j] += quad[j];
      }
    }
  }

  StoreEpilogue<Tier::sm90> store_;
  const Tiling& tiling_;
  const Divisor& splits_;
  Mbarrier& received_;
  Vector* inbox_;
  int warp_;
  int split_;
};

}  // namespace tileweft::detail
