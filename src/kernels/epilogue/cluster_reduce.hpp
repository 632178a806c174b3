#pragma once

#include "kernels/epilogue/store.hpp"
#include "kernels/mainloop/kernel_sm90.hpp"

namespace tileweft::detail {

/// The sink of a cluster that computes one cell and ends. If K is split, the splits deal the tile's slabs between them.
/// Each slab is sent to its owner's shared memory, where one warp adds it up in a fixed order and stores it. So
/// splitting K needs no workspace and no second kernel, and a block leaves as soon as its own slabs are done.
template <int Rows>
class ClusterSink {
 public:
  static constexpr int warps = Rows / Hopper::warp_rows;

  /// For each warp, one that completes when the other splits' terms have come. Each awaits one arrival.
  using Barriers = std::array<Mbarrier, warps>;
  template <int Columns>
  using Inbox = std::array<Vector, slabs_receivable(Rows, Columns) * Hopper::warp_rows * Columns / 4>;

  /// Its strips lie where the stages were.
  template <class LoopShared>
  TILEWEFT_DEVICE ClusterSink(const StoreParams& params, const LoopParams& loop, LoopShared& shared, int warp)
      : store_(params, reinterpret_cast<Strips&>(shared.ring)[warp]),
        tiling_(loop.schedule.tiling),
        splits_(loop.schedule.splits),
        received_(shared.pattern[warp]),
        inbox_(shared.inbox.data()),
        warp_(warp),
        split_(seat_of(loop).split) {
    static_assert(sizeof(Strips) <= sizeof shared.ring);
  }

  template <int Columns>
  TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
    const int owner = warp_ * tiling_.splits / warps;
    if (owner != split_) send(slab, owner);
    ptx::sync_named(1, warps * warp_size);  // Other warps may still be reading the stages.
    if (owner != split_) return;
    if (tiling_.splits > 1) receive(slab);
    store_.write<true>(slab, tile, row);
  }

  TILEWEFT_DEVICE static void finish() { StoreSink<Tier::sm90>::finish(); }

 private:
  using Quad = std::array<float, 4>;

  /// This lane's first place for one of the other splits' terms of this warp's slab.
  template <int Columns>
  [[nodiscard]] TILEWEFT_DEVICE Vector* place_of(int term) const {
    const int slab = splits_.divide(warp_ * tiling_.splits % warps);  // Among those of its owner.
    return inbox_ + (slab * (tiling_.splits - 1) + term) * (Columns / 8) * warp_size + ptx::lane_index();
  }

  template <int Columns>
  TILEWEFT_DEVICE void send(const Slab<Columns>& slab, int owner) const {
    Vector* const to = place_of<Columns>(split_ < owner ? split_ : split_ - 1);
    const int block = ptx::block_in_cluster() + (owner - split_) * tiling_.cell_tiles();
    TILEWEFT_UNROLL
    for (int i = 0; i < Columns / 8; ++i) {
      const Quad quad{slab.sums[4 * i], slab.sums[4 * i + 1], slab.sums[4 * i + 2], slab.sums[4 * i + 3]};
      ptx::store_in_block(to[i * warp_size], std::bit_cast<Vector>(quad), received_, block);
    }
  }

  template <int Columns>
  TILEWEFT_DEVICE void receive(Slab<Columns>& slab) const {
    const int terms = tiling_.splits - 1;
    if (ptx::elect_one()) ptx::arrive_expecting(received_, terms * warp_size * sizeof slab);
    ptx::sync_warp();
    const Vector* from = place_of<Columns>(0);
    ptx::wait(received_, 0);
    TILEWEFT_NO_UNROLL
    for (int term = 0; term < terms; ++term) {
      TILEWEFT_UNROLL
      for (int i = 0; i < Columns / 8; ++i, from += warp_size) {
        const auto quad = std::bit_cast<Quad>(Vector(*from));
        TILEWEFT_UNROLL
        for (int j = 0; j < 4; ++j) slab.sums[4 * i + j] += quad[j];
      }
    }
  }

  StoreSink<Tier::sm90> store_;
  const Tiling& tiling_;
  const Divisor& splits_;
  Mbarrier& received_;
  Vector* inbox_;
  int warp_;
  int split_;
};

}  // namespace tileweft::detail
