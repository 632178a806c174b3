#pragma once

#include "kernels/epilogue/store.hpp"
#include "kernels/scheduler/schedulers.hpp"

namespace tileweft::detail {

/// The split-K epilogue, for a cluster that computes one cluster tile and exits. Each of a tile's accumulators (one per
/// consumer warp) is owned by one of the splits. The other splits send their partial sums to the owner's shared memory,
/// where the matching warp adds them in a fixed order and stores the result. So split-K needs no workspace and no
/// second kernel, and a block exits as soon as its own accumulators are done.
template <class Shape, class Params>
class ClusterReduceEpilogue : public AnyOrderStoreEpilogue<Shape, Params> {
  using Store = AnyOrderStoreEpilogue<Shape, Params>;
  static constexpr int warps = Shape::consumer_warps;

 public:
  struct Shared {
    std::array<Vector, accumulators_receivable(Shape::rows, Shape::columns) * Hopper::warp_rows * Shape::columns / 4>
        inbox;
    /// A barrier for each warp, which completes when the other splits' partial sums have landed.
    std::array<Mbarrier, warps> received;
  };

  TILEWEFT_DEVICE static void init(Shared& shared) {
    for (Mbarrier& received : shared.received) ptx::init(received, 1);
  }

  /// The strips reuse the memory of the pipeline's stages, since no tile follows.
  TILEWEFT_DEVICE ClusterReduceEpilogue(const Params& params, auto& shared, int warp)
      : Store(params, reinterpret_cast<Store::Shared&>(shared.ring)[warp]),
        tiling_(params.mainloop.schedule.tiling),
        splits_(params.mainloop.schedule.splits),
        received_(shared.epilogue.received[warp]),
        inbox_(shared.epilogue.inbox.data()),
        warp_(warp),
        split_(position_of<Shape>(params.mainloop.schedule).split) {
    static_assert(sizeof(typename Store::Shared) <= sizeof shared.ring);
  }

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    const int owner = warp_ * tiling_.splits / warps;
    if (owner != split_) send(accumulator, owner);
    ptx::sync_named(1, warps * warp_size);  // Other warps may still be reading the stages.
    if (owner != split_) return;
    if (tiling_.splits > 1) receive(accumulator);
    Store::write(accumulator, tile, row);
  }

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

  const Tiling& tiling_;
  const Divisor& splits_;
  Mbarrier& received_;
  Vector* inbox_;
  int warp_;
  int split_;
};

}  // namespace tileweft::detail
