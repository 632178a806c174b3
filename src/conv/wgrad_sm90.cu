#include "conv/scatter.hpp"
#include "kernels/gemm_loop_sm90.hpp"
#include "kernels/store_sink.hpp"
#include "tileweft/detail/ptx/im2col.hpp"

namespace tileweft::detail {
namespace {

/// Of the filter.
struct Position {
  int image;
  int p;
  int q;

  TILEWEFT_DEVICE Position(const WgradParams& params, int number) {
    const int row = params.columns.divide(number);
    image = params.rows.divide(row);
    p = row - image * params.rows.value();
    q = number - row * params.columns.value();
  }
};

/// The consumers of all blocks share the first pixels of all slices, so that no line is asked for twice.
TILEWEFT_DEVICE void prefetch_slices(const WgradParams& params, const ImageParams& walk, const ImagePrefetch& ahead,
                                     int thread, int consumers) {
  const Matrix& first = ahead.images.first;
  TILEWEFT_NO_UNROLL
  for (int i = ptx::block_index() * consumers + thread; i < ahead.lines; i += ptx::block_count() * consumers) {
    const int pixel = ahead.pixel_lines.divide(i);
    const int in_slice = params.slices.divide(pixel);
    const Position at(params, (pixel - in_slice * params.slices.value()) * params.slice_steps * box_side + in_slice);
    const int h = at.p * walk.h.stride;
    const int w = at.q * walk.w.stride;
    if (at.image < ahead.images.layers && h < first.batches && w < first.rows)
      ptx::prefetch_line(ahead.images[at.image].at(h, w, 0) + (i - pixel * ahead.pixel_lines.value()) * line_bytes);
  }
}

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

  TILEWEFT_DEVICE void load(SwizzledLines<Rows>& to, const TensorMap& map, const Position& position,
                            Mbarrier& full) const {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      if (i >= count_ || (i & sharing_.halvings) != sharing_.own) continue;
      const ImageCoordinates at{
          channels_[i],   image_.w.pixel(position.q, 0),        image_.h.pixel(position.p, 0),
          position.image, static_cast<std::uint16_t>(taps_[i]), static_cast<std::uint16_t>(taps_[i] >> 16U)};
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
template <int Rows>
struct Wgrad : LocalPattern {
  using Params = WgradParams;
  static constexpr std::string_view name = wgrad_name;
  static constexpr int rows = Rows;
  static constexpr int consumers = Rows / Hopper::warp_rows * warp_size;
  static constexpr bool source_loads = true;
  static constexpr bool halves = false;
  static constexpr bool overlaps = true;
  static constexpr int producer_registers = 56;
  static constexpr int consumer_registers = 224;
  static constexpr bool leaves_room = true;

  struct Shared {
    std::array<StripPair, consumers / warp_size> strips;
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
      if (params.is_pointwise) return load_matrices<Columns>(tile, a_sharing, b_sharing, for_each_step);
      const Boxes<Rows> a(params.a, bundle, tile.row, a_sharing);
      const Boxes<Columns> b(params.b, bundle, tile.column, b_sharing);
      for_each_step(a.bytes() + b.bytes(), [&](auto& stage, int step, Mbarrier& full) {
        // The last slice may run past the last image, where all is zero.
        const Position at(params, std::min(slice * params.slice_steps + step, params.steps) * box_side);
        a.load(stage.a.storage, params.loop.a.map, at, full);
        b.load(stage.b.storage, params.loop.b.map, at, full);
      });
    }

    /// There is one bundle.
    template <int Columns, class ForEachStep>
    TILEWEFT_DEVICE void load_matrices(const Tile& tile, const Sharing& a, const Sharing& b,
                                       const ForEachStep& for_each_step) const {
      const LoopParams& loop = params.loop;
      const int height = std::clamp(params.a.boxes * box_side - tile.row, 0, Rows);
      const int columns = std::clamp(params.b.boxes * box_side - tile.column, 0, Columns);
      a.with_request(loop.a, [&]<Request A>() {
        b.with_request(loop.b, [&]<Request B>() {
          for_each_step((height + columns) * line_bytes, [&](auto& stage, int step, Mbarrier& full) {
            const int pixel = std::min(tile.batch * params.slice_steps + step, params.steps) * box_side;
            stage.a.template load<A>(loop.a, a, 0, tile.row, height, pixel, full);
            stage.b.template load<B>(loop.b, b, 0, tile.column, columns, pixel, full);
          });
        });
      });
    }

    TILEWEFT_DEVICE static void prefetch(const Params& params, int thread) {
      prefetch_slices(params, params.a, params.a_prefetch, thread, consumers);
      prefetch_slices(params, params.b, params.b_prefetch, thread, consumers);
    }
  };

  class Sink : public StoreSink {
   public:
    template <class LoopShared>
    TILEWEFT_DEVICE Sink(const Params& params, LoopShared& shared, int warp)
        : StoreSink(params.store, shared.pattern.strips[warp]),
          params_(params),
          strip_(shared.pattern.strips[warp][0]) {}

    template <int Columns>
    TILEWEFT_DEVICE void write(Slab<Columns>& slab, const Tile& tile, int row) {
      if (!params_.scatters) return StoreSink::write(slab, tile, row);
      slab.emit(
          DType::f32, Columns, [&]() -> Strip& { return strip_; },
          [&](Strip& strip, int column, int /*width*/) {
            const int lane = ptx::lane_index();
            ptx::sync_warp();
            TILEWEFT_NO_UNROLL
            for (int i = 0; i < Hopper::warp_rows; ++i) {
              scatter(params_.scatter, params_.store.alpha * strip.element<float>(i, lane), tile.batch, row + i,
                      tile.column + column + lane);
            }
            ptx::sync_warp();
          });
    }

   private:
    const Params& params_;
    Strip& strip_;
  };
};

const KernelTable table = gemm_table<Wgrad<Hopper::rows>, wgrad_forms>();
const KernelTable short_table = gemm_table<Wgrad<box_side>, short_wgrad_forms>();

}  // namespace
}  // namespace tileweft::detail
