#include "conv/kernel/config.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"
#include "tileweft/detail/ptx/tma.hpp"

namespace tileweft::detail::conv {
namespace {

/// Prefetches the first pixels of every slice into L2. The consumers of all blocks share the work, so that no line is
/// requested twice.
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

/// The boxes that make up one operand's part of a tile. Boxes past the operand's edge are not loaded, and feed only
/// results that are never stored. Blocks that share the part load alternate boxes, and multicast them.
template <int Rows>
class Boxes {
 public:
  TILEWEFT_DEVICE Boxes(const ImageParams& image, int bundle, int first_row, const Sharing& sharing)
      : image_(image),
        sharing_(sharing),
        count_(std::max(std::min(image.boxes - first_row / box_side, Rows / box_side), 0)) {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) boxes_[i] = Box::of(image, bundle, first_row / box_side + i);
  }

  [[nodiscard]] TILEWEFT_DEVICE int bytes() const { return count_ * box_side * line_bytes; }

  TILEWEFT_DEVICE void load(SwizzledLines<Rows>& to, const TensorMap& map, const Position& position,
                            Mbarrier& full) const {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      if (i >= count_ || (i & sharing_.halvings) != sharing_.own) continue;
      const ImageCoordinates at{boxes_[i].channel,
                                image_.w.pixel(position.q, 0),
                                image_.h.pixel(position.p, 0),
                                position.image,
                                boxes_[i].across(),
                                boxes_[i].down()};
      ptx::tma_load_im2col(&to.lines[i * box_side], map, at, full, sharing_.halvings > 0 ? sharing_.mask : 0);
    }
  }

 private:
  const ImageParams& image_;
  Sharing sharing_;
  int count_;
  std::array<Box, Rows / box_side> boxes_{};
};

/// dy^T times the patches of x, or the transpose of that, over one slice of the pixels.
template <int Rows>
struct Wgrad : LocalConfig {
  using Params = WgradParams;
  static constexpr std::string_view name = wgrad_name;
  static constexpr int rows = Rows;
  static constexpr int consumers = Rows / Hopper::warp_rows * warp_size;
  static constexpr bool has_own_loader = true;
  static constexpr bool halves = false;
  static constexpr bool uses_pdl = true;
  static constexpr int producer_registers = 56;
  static constexpr int consumer_registers = 224;
  static constexpr bool leaves_room = true;

  struct Shared {};

  struct Loader : LocalConfig::Loader {
    const Params& params;

    TILEWEFT_DEVICE Loader(const Params& params, Shared& shared)
        : LocalConfig::Loader(params, shared), params(params) {}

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
        a.load(stage.a.storage, params.mainloop.a.map, at, full);
        b.load(stage.b.storage, params.mainloop.b.map, at, full);
      });
    }

    /// Loads a pointwise layer as two plain matrices. Such a layer has one bundle.
    template <int Columns, class ForEachStep>
    TILEWEFT_DEVICE void load_matrices(const Tile& tile, const Sharing& a, const Sharing& b,
                                       const ForEachStep& for_each_step) const {
      const MainloopParams& mainloop = params.mainloop;
      const int height = std::clamp(params.a.boxes * box_side - tile.row, 0, Rows);
      const int columns = std::clamp(params.b.boxes * box_side - tile.column, 0, Columns);
      const auto load = [&](int a_rows, int b_rows) {
        a.with_request(mainloop.a, [&]<Request A>() {
          b.with_request(mainloop.b, [&]<Request B>() {
            for_each_step((a_rows + b_rows) * line_bytes, [&](auto& stage, int step, Mbarrier& full) {
              const int pixel = std::min(tile.batch * params.slice_steps + step, params.steps) * box_side;
              stage.a.template load<A>(mainloop.a, a, 0, tile.row, a_rows, pixel, full);
              stage.b.template load<B>(mainloop.b, b, 0, tile.column, b_rows, pixel, full);
            });
          });
        });
      };
      // Branches on the tile's edges would take longer than a small tile's step.
      if (Rows + Columns <= 3 * box_side && height == Rows && columns == Columns) return load(Rows, Columns);
      load(height, columns);
    }

    TILEWEFT_DEVICE static void prefetch(const Params& params, int thread) {
      prefetch_slices(params, params.a, params.a_prefetch, thread, consumers);
      prefetch_slices(params, params.b, params.b_prefetch, thread, consumers);
      if (!params.starts_sum_early || thread >= warp_size) return;
      // Let `sum_slices` start now, so that its blocks are spread while every SM is busy. Later they would crowd onto
      // the first SMs to fall idle, run slowly there, and keep the next call from starting.
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();
    }
  };

  using Epilogue = WgradEpilogue<Tier::sm90>;
};

const KernelTable table = gemm_table<Wgrad<Hopper::rows>, wgrad_forms>();
const KernelTable short_table = gemm_table<Wgrad<box_side>, short_wgrad_forms>();

}  // namespace
}  // namespace tileweft::detail::conv
