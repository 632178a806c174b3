#include "gemm/grouped/kernel/epilogue.hpp"
#include "kernels/loader/tma.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"
#include "kernels/mainloop/table.hpp"
#include "kernels/mainloop/wgmma.hpp"

namespace tileweft::detail::grouped {
namespace {

/// Loads both operands from the tail that starts with the group. The last step ends with the group, so the first starts
/// before the tail, where TMA fills it with zeros.
template <class Shape>
class WgradLoader {
 public:
  static constexpr int registers = 40;
  static constexpr int most_warps = 1;
  TILEWEFT_DEVICE static int warps(const WgradParams& /*params*/) { return 1; }
  TILEWEFT_DEVICE static void prefetch(const WgradParams& /*params*/, int /*thread*/) {}

  TILEWEFT_DEVICE WgradLoader(const WgradParams& params, auto& /*shared*/) : params_(params) {}

  TILEWEFT_DEVICE static void wait_until_ready(const Tile& /*tile*/) {}

  TILEWEFT_DEVICE void load(const GroupTile& tile, const auto& for_each_step) const {
    const int start = tile.rows.end - tile.rows.begin - tile.steps() * Shape::depth;
    for_each_step(int{sizeof(typename Shape::Stage)}, [&](Shape::Stage& stage, int step, Mbarrier& full) {
      const int k = start + step * Shape::depth;
      const Sharing alone{};
      TmaLoader<Shape>::template load_operand<Request::plain>(stage.a, params_.mainloop.a, alone,
                                                              {k, tile.row, tile.rows.begin}, Shape::rows, full);
      TmaLoader<Shape>::template load_operand<Request::plain>(stage.b, params_.mainloop.b, alone,
                                                              {k, tile.column, tile.rows.begin}, Shape::columns, full);
    });
  }

 private:
  const WgradParams& params_;
};

template <class Shape>
using GroupedWgrad = GemmKernel<WgradLoader<Shape>, Wgmma<Shape>, DepthScheduler<Shape>,
                                WgradEpilogue<DeferredStoreEpilogue<Shape, WgradParams>>>;

const KernelTable table = gemm_table<GroupedWgrad, Tier::sm90, wgrad_forms>(wgrad_name);

}  // namespace
}  // namespace tileweft::detail::grouped
