#include "conv/params.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::conv {
namespace {

/// A thread keeps to eight channels of the result, so it works out where they come from once, for many pixels.
struct Unfold : StreamingKernel {
  using Params = UnfoldParams;
  struct Shared {};
  static constexpr int blocks_per_sm = Params::blocks_per_sm;

  /// Where a channel of the result comes from, relative to the pixel under the filter's first tap.
  struct Origin {
    std::int64_t offset;
    int h;  ///< Far outside the image if the channel is padding.
    int w;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int lanes = std::min(params.pixel_vectors, int{threads});
    const int block_pixels = threads / lanes;
    if (ptx::thread_index() >= block_pixels * lanes) return;
    for (int vector = ptx::thread_index() % lanes; vector < params.pixel_vectors; vector += lanes) {
      std::array<Origin, 8> origins{};
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) origins[i] = origin_of(params, 8 * vector + i);
      int image = 0;
      int p = 0;
      for (int q = ptx::block_index() * block_pixels + ptx::thread_index() / lanes;;
           q += ptx::block_count() * block_pixels) {
        const int rows = params.width.divide(q);
        const int images = params.height.divide(p + rows);
        q -= rows * params.width.value();
        p += rows - images * params.height.value();
        if (images >= params.to.layers - image) break;
        image += images;
        reinterpret_cast<Vector*>(params.to[image].at(p, q, 0))[vector] =
            gather(params, origins, image, params.h.pixel(p, 0), params.w.pixel(q, 0));
      }
    }
  }

  TILEWEFT_DEVICE static Origin origin_of(const Params& params, int place) {
    const Matrix& from = params.from.first;
    const int tap = place / params.bundle_channels;
    const int channel = place % params.bundle_channels + tap / params.w.taps / params.h.taps * params.bundle_channels;
    const int h = tap / params.w.taps % params.h.taps * params.h.dilation;
    const int w = tap % params.w.taps * params.w.dilation;
    return {h * from.batch_stride + w * from.row_stride + channel * from.column_stride,
            channel < from.columns ? h : 1 << 30, w};
  }

  TILEWEFT_DEVICE static Vector gather(const Params& params, const std::array<Origin, 8>& origins, int image, int h,
                                       int w) {
    const auto* corner = reinterpret_cast<const std::uint16_t*>(params.from[image].at(h, w, 0));
    const auto element = [&](int i) -> std::uint32_t {
      return params.h.contains(h + origins[i].h) && params.w.contains(w + origins[i].w) ? corner[origins[i].offset] : 0;
    };
    return {{element(0) | element(1) << 16U, element(2) | element(3) << 16U, element(4) | element(5) << 16U,
             element(6) | element(7) << 16U}};
  }
};

const KernelTable table{describe<Unfold>("unfold_images")};

}  // namespace
}  // namespace tileweft::detail::conv
