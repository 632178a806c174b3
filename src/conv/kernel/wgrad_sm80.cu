#include "conv/kernel/parts.hpp"
#include "kernels/mainloop/mma_sync.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"

namespace tileweft::detail::conv {
namespace {

/// Loads one operand's part of a tile, pixel by pixel. Boxes past its edge are zero.
template <int Rows>
class ImageLoader {
 public:
  TILEWEFT_DEVICE ImageLoader(const ImageParams& image, const TensorMap& map, const StageCopier& copier, int bundle,
                              int first_row)
      : image_(image), layout_(layout_in<Im2colLayout>(map)), copier_(copier) {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      const int number = first_row / box_side + i;
      const Box box = Box::of(image, bundle, number);
      const auto [offset, bytes] = copier.part<2>(box.channel, static_cast<int>(layout_.sizes[0]));
      parts_[i] = {offset_of(box.down(), box.across()) + 2LL * box.channel + offset, box.down(), box.across(),
                   number < image.boxes ? bytes : 0};
    }
  }

  /// Starts loading line `first_line() + line` of every box.
  TILEWEFT_DEVICE void load(SwizzledLines<Rows>& to, int line, const Position& position, bool is_wanted) const {
    const bool exists = is_wanted && position.image < static_cast<int>(layout_.sizes[3]);
    const int h = image_.h.pixel(position.p, 0);
    const int w = image_.w.pixel(position.q, 0);
    const std::byte* const corner =
        static_cast<const std::byte*>(layout_.data) + position.image * layout_.stride_bytes[2] + offset_of(h, w);
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      const Part& part = parts_[i];
      const bool is_inside = image_.h.contains(h + part.down) && image_.w.contains(w + part.across);
      copier_.copy(to, i * box_side + line, corner + part.offset, exists && is_inside ? part.bytes : 0);
    }
  }

 private:
  /// This thread's vector of a box's pixel, counted from the filter's corner.
  struct Part {
    std::int64_t offset;
    int down;
    int across;
    int bytes;
  };

  [[nodiscard]] TILEWEFT_DEVICE std::int64_t offset_of(int h, int w) const {
    return h * layout_.stride_bytes[1] + w * layout_.stride_bytes[0];
  }

  const ImageParams& image_;
  const Im2colLayout& layout_;
  const StageCopier& copier_;
  std::array<Part, Rows / box_side> parts_{};
};

/// As on Hopper, except that a pointwise layer is loaded like any other.
template <class Shape>
class Im2colLoader {
 public:
  TILEWEFT_DEVICE Im2colLoader(const WgradParams& params, auto& /*shared*/) : params_(params) {}

  TILEWEFT_DEVICE static void wait_until_ready(const Tile& /*tile*/) {}

  TILEWEFT_DEVICE void load(const Tile& tile, const StageCopier& copier, const auto& for_each_step) const {
    const int slice = params_.bundles.divide(tile.batch);
    const int bundle = tile.batch - slice * params_.bundles.value();
    const ImageLoader<Shape::rows> a(params_.a, params_.mainloop.a.map, copier, bundle, tile.row);
    const ImageLoader<Shape::columns> b(params_.b, params_.mainloop.b.map, copier, bundle, tile.column);
    for_each_step([&](Shape::Stage& stage, int step, bool is_wanted) {
      // The last slice may run past the last image, where all is zero.
      const int first = std::min(slice * params_.slice_steps + step, params_.steps) * box_side + copier.first_line();
      TILEWEFT_NO_UNROLL  // The widest tile has no registers for two positions.
      for (int line = 0; line < box_side; line += StageCopier::line_step) {
        const Position position(params_, first + line);
        a.load(stage.a.storage, line, position, is_wanted);
        b.load(stage.b.storage, line, position, is_wanted);
      }
    });
  }

 private:
  const WgradParams& params_;
};

/// A `WgradEpilogue` that is made anew for each accumulator, because the widest tile has no register to spare.
template <class Shape>
class StatelessEpilogue : public WgradEpilogue<Shape> {
 public:
  TILEWEFT_DEVICE StatelessEpilogue(const WgradParams& params, auto& shared, int /*warp*/)
      : WgradEpilogue<Shape>(params, shared, 0), params_(params), strips_(shared.epilogue) {}

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    WgradEpilogue<Shape>(params_, strips_[ptx::opaque(ptx::thread_index()) / warp_size]).write(accumulator, tile, row);
  }

 private:
  const WgradParams& params_;
  WgradEpilogue<Shape>::Shared& strips_;
};

template <class Shape>
using Wgrad = PortableGemmKernel<Im2colLoader<Shape>, MmaSync<Shape>, StaticScheduler<Shape>, StatelessEpilogue<Shape>>;

const KernelTable table = gemm_table<Wgrad, Tier::sm80, portable_wgrad_forms>(wgrad_name);

}  // namespace
}  // namespace tileweft::detail::conv
