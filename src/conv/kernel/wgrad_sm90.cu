#include "conv/kernel/parts.hpp"
#include "kernels/loader/tma.hpp"
#include "kernels/mainloop/gemm_kernel.hpp"
#include "kernels/mainloop/wgmma.hpp"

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

/// Loads dy and the patches of x, in either order, over one slice of the pixels. A step has so many boxes that up to
/// four warps take turns.
template <class Shape>
class Im2colLoader : public TmaLoader<Shape> {
 public:
  static constexpr int registers = 56;
  static constexpr int most_warps = warps_per_warpgroup;
  TILEWEFT_DEVICE static int warps(const WgradParams& params) { return params.loaders; }

  TILEWEFT_DEVICE static void prefetch(const WgradParams& params, int thread) {
    prefetch_slices(params, params.a, params.a_prefetch, thread, Shape::consumer_warps * warp_size);
    prefetch_slices(params, params.b, params.b_prefetch, thread, Shape::consumer_warps * warp_size);
    if (!params.starts_sum_early || thread >= warp_size) return;
    // Let `sum_slices` start now, so that its blocks are spread while every SM is busy. Later they would crowd onto
    // the first SMs to fall idle, run slowly there, and keep the next call from starting.
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
  }

  TILEWEFT_DEVICE Im2colLoader(const WgradParams& params, auto& shared)
      : TmaLoader<Shape>(params, shared), params_(params) {}

  TILEWEFT_DEVICE void load(const Tile& tile, const auto& for_each_step) const {
    const int slice = params_.bundles.divide(tile.batch);
    const int bundle = tile.batch - slice * params_.bundles.value();
    if (params_.is_pointwise) return load_matrices(tile, for_each_step);
    const Boxes<Shape::rows> a(params_.a, bundle, tile.row, this->a_);
    const Boxes<Shape::columns> b(params_.b, bundle, tile.column, this->b_);
    for_each_step(a.bytes() + b.bytes(), [&](Shape::Stage& stage, int step, Mbarrier& full) {
      const Position at(params_, first_pixel(slice, step));
      a.load(stage.a.storage, params_.mainloop.a.map, at, full);
      b.load(stage.b.storage, params_.mainloop.b.map, at, full);
    });
  }

 private:
  /// The last slice may run past the last image, where all is zero.
  [[nodiscard]] TILEWEFT_DEVICE int first_pixel(int slice, int step) const {
    return std::min(slice * params_.slice_steps + step, params_.steps) * box_side;
  }

  /// Loads a pointwise layer as two plain matrices. Such a layer has one bundle.
  TILEWEFT_DEVICE void load_matrices(const Tile& tile, const auto& for_each_step) const {
    constexpr int all_rows = Shape::rows;
    constexpr int all_columns = Shape::columns;
    const int rows = std::clamp(params_.a.boxes * box_side - tile.row, 0, all_rows);
    const int columns = std::clamp(params_.b.boxes * box_side - tile.column, 0, all_columns);
    const auto load = [&](int a_rows, int b_rows) {
      Tile part = tile;
      part.batch = 0;
      part.columns = b_rows;
      this->load_rows(part, a_rows, a_rows + b_rows, for_each_step,
                      [&](int step) { return first_pixel(tile.batch, step); });
    };
    // Branches on the tile's edges would take longer than a small tile's step.
    if (all_rows + all_columns <= 3 * box_side && rows == all_rows && columns == all_columns)
      return load(all_rows, all_columns);
    load(rows, columns);
  }

  const WgradParams& params_;
};

template <class Shape>
using Wgrad = GemmKernel<Im2colLoader<Shape>, Wgmma<Shape>, StaticScheduler<Shape>, WgradEpilogue<Shape>>;

const KernelTable table = gemm_table<Wgrad, Tier::sm90, wgrad_forms>(wgrad_name);
const KernelTable short_table = gemm_table<Wgrad, Tier::sm90, short_wgrad_forms>(wgrad_name);

}  // namespace
}  // namespace tileweft::detail::conv
