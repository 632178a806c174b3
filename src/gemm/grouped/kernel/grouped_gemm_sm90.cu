#include "gemm/grouped/kernel/epilogue.hpp"
#include "gemm/grouped/kernel/gatherer.hpp"
#include "gemm/grouped/kernel/mover.hpp"
#include "gemm/grouped/kernel/tile_queue.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"
#include "kernels/mainloop/table.hpp"
#include "kernels/mainloop/wgmma.hpp"

namespace tileweft::detail::grouped {
namespace {

/// TMA loads the group's weight. It also loads rows that lie in order. Other rows are gathered by all four producer
/// warps, which take turns to ask for the weight.
template <class Shape>
class GroupedLoader {
 public:
  static constexpr int registers = 40;
  static constexpr int most_warps = warps_per_warpgroup;
  TILEWEFT_DEVICE static int warps(const GroupedParams& params) { return params.gathers ? most_warps : 1; }
  TILEWEFT_DEVICE static int arrivals(const GroupedParams& params) {
    return params.gathers ? most_warps * warp_size + 1 : 1;
  }

  TILEWEFT_DEVICE static void prefetch(const GroupedParams& /*params*/, int /*thread*/) {}

  /// The producers do not wait for their copies, so the proxy fence that `wgmma` needs is on the consumers' side.
  TILEWEFT_DEVICE static void acquire(const GroupedParams& params) {
    if (params.gathers) ptx::fence_shared_for_tma();
  }

  TILEWEFT_DEVICE GroupedLoader(const GroupedParams& params, int warp) : params_(params), warp_(warp) {}

  TILEWEFT_DEVICE void load(const GroupTile& tile, const auto& for_each_step) const {
    if (!params_.gathers) return load_in_order(tile, for_each_step);
    RowGatherer<Shape::rows> gatherer(params_.source, tile.rows, warp_);
    for_each_step([&](Shape::Stage& stage, int step, Mbarrier& full) {
      if (warp_ == step % most_warps && ptx::elect_one()) {
        ptx::arrive_expecting(full, sizeof stage.b);
        load_weight(stage, tile, step, full);
      }
      ptx::sync_warp();
      gatherer.copy(&stage.a.storage, step);
      ptx::arrive_after_copies(full);
    });
  }

 private:
  /// A box has a warpgroup's rows. Those that belong to later groups feed only results that are never stored.
  TILEWEFT_DEVICE void load_in_order(const GroupTile& tile, const auto& for_each_step) const {
    constexpr int box = Hopper::short_rows;
    const int rows = round_up(tile.rows.end - tile.row, box);
    for_each_step([&](Shape::Stage& stage, int step, Mbarrier& full) {
      if (ptx::elect_one()) {
        ptx::arrive_expecting(full, rows * line_bytes + int{sizeof stage.b});
        load_weight(stage, tile, step, full);
        TILEWEFT_UNROLL
        for (int row = 0; row < Shape::rows; row += box) {
          if (row < rows)
            ptx::tma_load(&stage.a.storage.lines[row], params_.mainloop.a.map, {step * Shape::depth, tile.row + row, 0},
                          full);
        }
      }
      ptx::sync_warp();
    });
  }

  TILEWEFT_DEVICE void load_weight(Shape::Stage& stage, const Tile& tile, int step, Mbarrier& full) const {
    constexpr int half_columns = Shape::columns / 2;
    constexpr int box = Shape::b_major == Major::k ? half_columns : Hopper::depth;
    const OperandParams& weight = params_.mainloop.b;
    const int k = step * Shape::depth;
    TILEWEFT_UNROLL
    for (int line = 0; line < Shape::columns; line += box) {
      const int output = params_.first_output(tile.column, Shape::columns, line / half_columns) + line % half_columns;
      const int batch = tile.batch * weight.batch_step;
      const Coordinates at = Shape::b_major == Major::k ? Coordinates{k, output, batch} : Coordinates{output, k, batch};
      void* const to = &stage.b.storage.lines[line];
      weight.read_once ? ptx::tma_load_once(to, weight.map, at, full) : ptx::tma_load(to, weight.map, at, full);
    }
  }

  const GroupedParams& params_;
  int warp_;
};

/// Also tells the next product when it may start.
template <class Shape, class Base = GroupedEpilogue<Shape, DeferredStoreEpilogue<Shape, GroupedParams>>>
class HandingEpilogue : public Base {
 public:
  TILEWEFT_DEVICE HandingEpilogue(const GroupedParams& params, auto& shared, int warp)
      : Base(params, shared, warp), signal_(params.mainloop.schedule, shared.scheduler) {}

  TILEWEFT_DEVICE void begin(const Tile& tile) {
    signal_.before(tile.row, [&] { this->flush(); });
  }

  TILEWEFT_DEVICE void finish() {
    Base::finish();
    signal_.send([&] { this->await_stores(); });
  }

 private:
  HandoverSignal signal_;
};

template <class Shape>
using GroupedGemm =
    Fetching<GemmKernel<GroupedLoader<Shape>, Wgmma<Shape>, QueueScheduler<Shape>, HandingEpilogue<Shape>>>;

const KernelTable table = gemm_table<GroupedGemm, Tier::sm90, gemm_forms>(gemm_name);

}  // namespace
}  // namespace tileweft::detail::grouped
