#include "gemm/dense/gated/params.hpp"
#include "gemm/dense/kernel/kernels.hpp"

namespace tileweft::detail::dense {
namespace {

template <class Shape>
struct GateUpLoader : TmaLoader<Shape> {
  using TmaLoader<Shape>::TmaLoader;

  TILEWEFT_DEVICE void load(const Tile& tile, const auto& for_each_step) const {
    constexpr int half = Shape::columns / 2;
    const MainloopParams& mainloop = this->mainloop_;
    this->a_.with_request(mainloop.a, [&]<Request A>() {
      this->b_.with_request(mainloop.b, [&]<Request B>() {
        const int bytes = (mainloop.a.loaded_rows + 2 * mainloop.b.loaded_rows) * line_bytes;
        for_each_step(bytes, [&](Shape::Stage& stage, int step, Mbarrier& full) {
          const int k = step * Shape::depth;
          this->template load_operand<A>(stage.a, mainloop.a, this->a_, {k, tile.row, tile.batch}, Shape::rows, full);
          auto* const halves = reinterpret_cast<OperandTile<half, Major::k>*>(&stage.b);
          TILEWEFT_UNROLL
          for (int i = 0; i < 2; ++i)
            this->template load_operand<B>(halves[i], mainloop.b, this->b_, {k, tile.column / 2, i}, half, full);
        });
      });
    });
  }
};

template <class Shape>
using HalfStore =
    DeferredStoreEpilogue<TileShape<Tier::sm90, Shape::type, Shape::rows, Shape::columns / 2>, GatedParams>;

/// A lane's accumulator has each gate and its up at the same place in the two halves.
template <class Shape>
struct GatedEpilogue : HalfStore<Shape> {
  using Store = HalfStore<Shape>;
  using Store::Store;

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& sums, Tile tile, int row) {
    constexpr int count = Columns / 4;
    const bool is_stored = row < this->store().output.matrix.rows;
    Accumulator<Columns / 2> result{gated<count>(
        this->params_.alpha, is_stored ? this->params_.gate : Activate{}, [&](int i) { return sums.values[i]; },
        [&](int i) { return sums.values[count + i]; })};
    tile.column /= 2;
    Store::write(result, tile, row);
  }
};

template <class Shape>
using GatedGemm = GemmKernel<GateUpLoader<Shape>, Wgmma<Shape>, StaticScheduler<Shape>, GatedEpilogue<Shape>>;

const KernelTable table = gemm_table<GatedGemm, Tier::sm90, gated_forms>(gated_name);

}  // namespace
}  // namespace tileweft::detail::dense
