#include "conv/wgrad_pattern.hpp"
#include "kernels/gemm_loop_sm80.hpp"

namespace tileweft::detail {
namespace {

/// Loads one operand's part of a tile, pixel by pixel. Boxes past its edge are zero.
template <int Rows>
class ImageLoader {
 public:
  TILEWEFT_DEVICE ImageLoader(const ImageParams& image, const TensorMap& map, int bundle, int first_row)
      : image_(image), layout_(layout_in<Im2colLayout>(map)), count_(image.boxes - first_row / box_side) {
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) boxes_[i] = Box::of(image, bundle, first_row / box_side + i);
  }

  /// Into the `line` after this thread's first, of every box.
  TILEWEFT_DEVICE void load(SwizzledLines<Rows>& to, const StageCopier& copier, int line, const Position& position,
                            bool is_wanted) const {
    const bool exists = is_wanted && position.image < layout_.sizes[3];
    const std::byte* const image =
        static_cast<const std::byte*>(layout_.data) + position.image * layout_.stride_bytes[2];
    TILEWEFT_UNROLL
    for (int i = 0; i < Rows / box_side; ++i) {
      const int h = image_.h.pixel(position.p, 0) + boxes_[i].down();
      const int w = image_.w.pixel(position.q, 0) + boxes_[i].across();
      const auto [offset, bytes] = copier.part<2>(boxes_[i].channel, static_cast<int>(layout_.sizes[0]));
      copier.copy(
          to, i * box_side + line,
          image + h * layout_.stride_bytes[1] + w * layout_.stride_bytes[0] + (2LL * boxes_[i].channel + offset),
          exists && i < count_ && image_.h.contains(h) && image_.w.contains(w) ? bytes : 0);
    }
  }

 private:
  const ImageParams& image_;
  const Im2colLayout& layout_;
  int count_;
  std::array<Box, Rows / box_side> boxes_{};
};

/// As on Hopper, except that a pointwise layer is loaded like any other.
struct PortableWgrad : LocalPattern {
  using Params = WgradParams;
  using Sink = WgradSink<Tier::sm80>;
  static constexpr std::string_view name = wgrad_name;
  static constexpr bool source_loads = true;

  struct Shared {};

  struct Source {
    const Params& params;

    TILEWEFT_DEVICE Source(const Params& params, Shared& /*shared*/) : params(params) {}

    template <int Columns>
    [[nodiscard]] TILEWEFT_DEVICE auto loader(const Tile& tile, const StageCopier& copier) const {
      const int slice = params.bundles.divide(tile.batch);
      const int bundle = tile.batch - slice * params.bundles.value();
      const ImageLoader<Hopper::rows> a(params.a, params.loop.a.map, bundle, tile.row);
      const ImageLoader<Columns> b(params.b, params.loop.b.map, bundle, tile.column);
      return [&params = params, &copier, slice, a, b](auto& stage, int step, bool is_wanted) {
        // The last slice may run past the last image, where all is zero.
        const int first = std::min(slice * params.slice_steps + step, params.steps) * box_side + copier.first_line();
        TILEWEFT_UNROLL
        for (int line = 0; line < box_side; line += StageCopier::line_step) {
          const Position position(params, first + line);
          a.load(stage.a.storage, copier, line, position, is_wanted);
          b.load(stage.b.storage, copier, line, position, is_wanted);
        }
      };
    }
  };
};

const KernelTable table = portable_gemm_table<PortableWgrad, portable_wgrad_forms>();

}  // namespace
}  // namespace tileweft::detail
