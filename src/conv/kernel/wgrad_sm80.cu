#include "conv/kernel/config.hpp"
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
struct PortableWgrad : LocalConfig {
  using Params = WgradParams;
  static constexpr std::string_view name = wgrad_name;
  static constexpr bool has_own_loader = true;

  struct Shared {};

  /// It keeps no state between accumulators, because the widest tile has no register to spare.
  class Epilogue {
   public:
    template <class KernelShared>
    TILEWEFT_DEVICE Epilogue(const Params& params, KernelShared& shared, int /*warp*/)
        : params_(params), strips_(shared.strips) {}

    template <int Columns>
    TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
      WgradEpilogue<Tier::sm80>(params_, strips_[ptx::opaque(ptx::thread_index()) / warp_size])
          .write(accumulator, tile, row);
    }
    TILEWEFT_DEVICE static void finish() {}

   private:
    const Params& params_;
    Strips& strips_;
  };

  struct Loader {
    const Params& params;

    TILEWEFT_DEVICE Loader(const Params& params, Shared& /*shared*/) : params(params) {}

    template <int Columns>
    [[nodiscard]] TILEWEFT_DEVICE auto step_loader(const Tile& tile, const StageCopier& copier) const {
      const int slice = params.bundles.divide(tile.batch);
      const int bundle = tile.batch - slice * params.bundles.value();
      const ImageLoader<Hopper::rows> a(params.a, params.mainloop.a.map, copier, bundle, tile.row);
      const ImageLoader<Columns> b(params.b, params.mainloop.b.map, copier, bundle, tile.column);
      return [&params = params, &copier, slice, a, b](auto& stage, int step, bool is_wanted) {
        // The last slice may run past the last image, where all is zero.
        const int first = std::min(slice * params.slice_steps + step, params.steps) * box_side + copier.first_line();
        TILEWEFT_NO_UNROLL  // The widest tile has no registers for two positions.
        for (int line = 0; line < box_side; line += StageCopier::line_step) {
          const Position position(params, first + line);
          a.load(stage.a.storage, line, position, is_wanted);
          b.load(stage.b.storage, line, position, is_wanted);
        }
      };
    }
  };
};

const KernelTable table = portable_gemm_table<PortableWgrad, portable_wgrad_forms>();

}  // namespace
}  // namespace tileweft::detail::conv
