#pragma once

#include "kernels/epilogue/cluster_sum.hpp"
#include "kernels/epilogue/store.hpp"
#include "kernels/scheduler/schedulers.hpp"

namespace tileweft::detail {

/// The split-K epilogue, for a cluster that computes one cluster tile and exits. It adds the splits by a `ClusterSum`,
/// so it needs no workspace and no second kernel, and a block exits as soon as its own accumulators are done.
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
        sum_(params.mainloop.schedule.splits, position_of<Shape>(params.mainloop.schedule).split,
             params.mainloop.schedule.tiling.tiles_per_cluster(), warp, shared.epilogue.inbox.data(),
             shared.epilogue.received[warp]) {
    static_assert(sizeof(typename Store::Shared) <= sizeof shared.ring);
  }

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    if (!sum_.owns()) sum_.send(accumulator.values);
    ptx::sync_named(1, warps * warp_size);  // Other warps may still be reading the stages.
    if (!sum_.owns()) return;
    if (this->params_.mainloop.schedule.tiling.splits > 1) sum_.receive(accumulator.values);
    Store::write(accumulator, tile, row);
  }

 private:
  ClusterSum<warps> sum_;
};

}  // namespace tileweft::detail
