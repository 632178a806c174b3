#include "gemm/grouped/kernel/epilogue.hpp"
#include "gemm/grouped/kernel/gatherer.hpp"
#include "gemm/grouped/kernel/mover.hpp"
#include "kernels/mainloop/mma_sync.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"
#include "kernels/mainloop/table.hpp"

namespace tileweft::detail::grouped {
namespace {

/// All warps gather the rows, and copy the group's weight.
template <class Shape>
class PortableGroupedLoader {
 public:
  TILEWEFT_DEVICE PortableGroupedLoader(const GroupedParams& params, auto& /*shared*/) : params_(params) {}

  TILEWEFT_DEVICE static void wait_until_ready(const Tile& /*tile*/) {}

  TILEWEFT_DEVICE void load(const GroupTile& tile, const StageCopier& copier, const auto& for_each_step) const {
    RowGatherer<Shape::rows, 1, Shape::consumer_warps> gatherer(params_.source, tile.rows,
                                                                ptx::broadcast(ptx::thread_index() / warp_size, 0));
    for_each_step([&](Shape::Stage& stage, int step, bool is_wanted) {
      if (is_wanted) gatherer.copy(&stage.a.storage, step);
      AsyncCopyLoader<Shape>::load_operand(stage.b, copier, params_.mainloop.b,
                                           {step * Shape::depth, tile.column, tile.batch}, is_wanted);
    });
  }

 private:
  const GroupedParams& params_;
};

/// Copies the group's rows of both operands, and fills the last step with zeros.
template <class Shape>
class PortableWgradLoader {
 public:
  TILEWEFT_DEVICE PortableWgradLoader(const WgradParams& params, auto& /*shared*/) : params_(params) {}

  TILEWEFT_DEVICE static void wait_until_ready(const Tile& /*tile*/) {}

  TILEWEFT_DEVICE void load(const GroupTile& tile, const StageCopier& copier, const auto& for_each_step) const {
    for_each_step([&](Shape::Stage& stage, int step, bool is_wanted) {
      const auto copy = [&](auto& to, const OperandParams& from, int first, int count) {
        TILEWEFT_UNROLL
        for (int line = 0; line < count; line += Shape::depth) {
          copier.load<Shape::depth, size_of(Shape::type)>(to.storage, line, from.map,
                                                          {first + line, tile.rows.begin + step * Shape::depth, 0},
                                                          is_wanted, tile.rows.end);
        }
      };
      copy(stage.a, params_.mainloop.a, tile.row, Shape::rows);
      copy(stage.b, params_.mainloop.b, tile.column, Shape::columns);
    });
  }

 private:
  const WgradParams& params_;
};

template <class Shape>
using GroupedGemm = Fetching<PortableGemmKernel<PortableGroupedLoader<Shape>, MmaSync<Shape>, RowScheduler<Shape>,
                                                GroupedEpilogue<Shape, StoreEpilogue<Shape, GroupedParams>>>>;

template <class Shape>
using GroupedWgrad = PortableGemmKernel<PortableWgradLoader<Shape>, MmaSync<Shape>, DepthScheduler<Shape>,
                                        WgradEpilogue<StoreEpilogue<Shape, WgradParams>>>;

const KernelTable gemms = gemm_table<GroupedGemm, Tier::sm80, portable_gemm_forms>(gemm_name);
const KernelTable wgrads = gemm_table<GroupedWgrad, Tier::sm80, portable_wgrad_forms>(wgrad_name);

}  // namespace
}  // namespace tileweft::detail::grouped
