#include "conv/params.hpp"
#include "kernels/gemm_loop_sm90.hpp"
#include "kernels/store_sink.hpp"
#include "tileweft/detail/ptx/im2col.hpp"

namespace tileweft::detail {
namespace {

/// The boxes that make one operand's part of a tile. Those past its edge are not loaded, and feed only sums that are
/// never stored. Blocks that share the part take its boxes in turn.
template <int Rows>
class Boxes {
 public:
  TILEWEFT_DEVICE Boxes(const ImageParams& image, int bundle, int first_row, const Sharing& sharing)
      : image_(image),
        sharing_(sharing),
        count_(std::max(std::min(image.boxes - first_row / box_side, Rows / box_side), 0)) {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      const int box = first_row / box_side + i;
      const int tap = image.boxes_of_tap.divide(box);
      const int r = image.taps_of_row.divide(tap);
      channels_[i] = bundle * image.bundle_channels + (box - tap * image.boxes_of_tap.value()) * box_side;
      taps_[i] = static_cast<std::uint32_t>(r * image.h.dilation) << 16U | (tap - r * image.w.taps) * image.w.dilation;
    }
  }

  [[nodiscard]] TILEWEFT_DEVICE int bytes() const { return count_ * box_side * line_bytes; }

  TILEWEFT_DEVICE void load(SwizzledLines<Rows>& to, const TensorMap& map, int image, int p, int q,
                            Mbarrier& full) const {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      if (i >= count_ || (i & sharing_.halvings) != sharing_.own) continue;
      const ImageCoordinates at{channels_[i],
                                image_.w.pixel(q, 0),
                                image_.h.pixel(p, 0),
                                image,
                                static_cast<std::uint16_t>(taps_[i]),
                                static_cast<std::uint16_t>(taps_[i] >> 16U)};
      ptx::tma_load_im2col(&to.lines[i * box_side], map, at, full, sharing_.halvings > 0 ? sharing_.mask : 0);
    }
  }

 private:
  const ImageParams& image_;
  Sharing sharing_;
  int count_;
  std::array<int, Rows / box_side> channels_{};
  std::array<std::uint32_t, Rows / box_side> taps_{};
};

/// dy^T times the patches of x, or the transpose of that, over one slice of the pixels.
struct Wgrad : LocalPattern {
  using Params = WgradParams;
  static constexpr std::string_view name = wgrad_name;
  static constexpr bool source_loads = true;
  static constexpr bool halves = false;
  static constexpr bool overlaps = true;
  static constexpr int producer_registers = 56;
  static constexpr int consumer_registers = 224;

  struct Shared {
    Strips strips;
  };

  struct Source : LocalPattern::Source {
    const Params& params;

    TILEWEFT_DEVICE Source(const Params& params, Shared& shared)
        : LocalPattern::Source(params, shared), params(params) {}

    template <int Columns, class ForEachStep>
    TILEWEFT_DEVICE void load(const Tile& tile, const Sharing& a_sharing, const Sharing& b_sharing,
                              const ForEachStep& for_each_step) const {
      const int slice = params.bundles.divide(tile.batch);
      const int bundle = tile.batch - slice * params.bundles.value();
      const Boxes<Hopper::rows> a(params.a, bundle, tile.row, a_sharing);
      const Boxes<Columns> b(params.b, bundle, tile.column, b_sharing);
      for_each_step(a.bytes() + b.bytes(), [&](auto& stage, int step, Mbarrier& full) {
        // The last slice may run past the last image, where all is zero.
        const int pixel = std::min(slice * tile.k_end + step, params.steps) * box_side;
        const int row = params.columns.divide(pixel);
        const int image = params.rows.divide(row);
        const int p = row - image * params.rows.value();
        const int q = pixel - row * params.columns.value();
        a.load(stage.a.storage, params.loop.a.map, image, p, q, full);
        b.load(stage.b.storage, params.loop.b.map, image, p, q, full);
      });
    }
  };

  struct Sink : StoreSink {
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : StoreSink(params.store, shared.pattern.strips[warp]) {}
  };
};

const KernelTable table = gemm_table<Wgrad, wgrad_forms>();

}  // namespace
}  // namespace tileweft::detail
