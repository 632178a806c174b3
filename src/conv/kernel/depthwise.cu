#include "conv/depthwise_params.hpp"
#include "kernels/describe.hpp"
#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::conv {
namespace {

/// A thread slides its row of taps along a run in registers, so a pixel that it loads serves all of them:
///
///     x      0 1 2 3 4 5 6 7 8
///     dy     0 1 2 3 4 5 6        tap 0
///              0 1 2 3 4 5 6      tap 1
///                0 1 2 3 4 5 6    tap 2
///
/// The threads of the other rows load the same pixels, from L1.
template <DType Type, DepthwiseForm Form>
struct Depthwise {
  using Params = DepthwiseParams;
  static constexpr int threads = DepthwiseWork::threads;
  static constexpr int blocks_per_sm = 1;
  static constexpr int taps = Form.taps;
  static constexpr int channels = Form.channels;
  using TapSums = std::array<float, channels>;
  using Sums = std::array<TapSums, taps>;

  struct Shared {
    alignas(16) std::array<std::array<TapSums, threads>, taps> sums;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const DepthwiseWork& work = params.work;
    const int team_threads = params.h.taps * work.lanes;
    const int team = ptx::thread_index() / team_threads;
    const int position = ptx::thread_index() % team_threads;
    const int filter_row = position / work.lanes;
    ptx::let_next_kernel_start();
    ptx::wait_for_earlier_kernel();
    for (int item = ptx::block_index(); item < work.tiles * work.slices; item += ptx::block_count()) {
      const int slice = item / work.tiles;
      const int channel = (item % work.tiles * work.lanes + position % work.lanes) * channels;
      const bool has_work = team < work.teams && channel < params.partials.columns;
      Sums sums{};
      const std::int64_t first = std::int64_t{slice * work.teams + team} * work.team_runs;
      const auto count = static_cast<int>(std::clamp<std::int64_t>(work.runs - first, 0, work.team_runs));
      TILEWEFT_NO_UNROLL
      for (int i = 0; has_work && i < count; ++i)
        add_run(sums, params, static_cast<int>(first) + i, filter_row, channel);

      TILEWEFT_UNROLL
      for (int tap = 0; tap < taps; ++tap) shared.sums[tap][ptx::thread_index()] = sums[tap];
      ptx::sync_block();
      for (int tap = team; has_work && tap < params.w.taps; tap += work.teams) {
        TapSums total{};
        add_in_order<DType::f32, 4>(total, work.teams, [&](int i) {
          return reinterpret_cast<const std::byte*>(&shared.sums[tap][i * team_threads + position]);
        });
        Packed<DType::f32, channels>::store(params.partials.at(slice, filter_row * params.w.taps + tap, channel),
                                            total.data());
      }
      ptx::sync_block();
    }
  }

 private:
  static constexpr int run_pixels = DepthwiseWork::run_pixels;
  using Pixel = Packed<Type, channels>;

  TILEWEFT_DEVICE static void add_run(Sums& sums, const Params& params, int run, int filter_row, int channel) {
    const DepthwiseWork& work = params.work;
    const int strip = work.rows.divide(run);
    const int image = work.row_runs.divide(strip);
    const int p = run - strip * work.rows.value();
    const int q = (strip - image * work.row_runs.value()) * run_pixels;
    const int h = params.h.pixel(p, filter_row);
    if (!params.h.contains(h)) return;
    const auto x = load<run_pixels + taps - 1>(params.x, image, h, q - params.w.before, channel);
    const auto dy = load<run_pixels>(params.dy, image, p, q, channel);
    TILEWEFT_UNROLL
    for (int i = 0; i < run_pixels; ++i) {
      TILEWEFT_UNROLL
      for (int tap = 0; tap < taps; ++tap) {
        TILEWEFT_UNROLL
        for (int c = 0; c < channels; ++c) sums[tap][c] += dy[i][c] * x[i + tap][c];
      }
    }
  }

  /// Neighbours in a row, with zeros for those that lie outside it.
  template <int Count>
  TILEWEFT_DEVICE static std::array<Pixel, Count> load(const Stack& images, int image, int row, int column,
                                                       int channel) {
    const Matrix& first = images.first;
    const std::byte* from = first.data + size_of(Type) * (image * images.layer_stride + row * first.batch_stride +
                                                          column * first.row_stride + channel);
    std::array<Pixel, Count> pixels{};
    TILEWEFT_UNROLL
    for (int i = 0; i < Count; ++i, from += size_of(Type) * first.row_stride) {
      if (static_cast<unsigned>(column + i) < static_cast<unsigned>(first.rows)) pixels[i] = Pixel::load(from);
    }
    return pixels;
  }
};

template <DType Type, int Index>
Kernel kernel_of() {
  return describe<Depthwise<Type, depthwise_forms[Index]>>(depthwise_forms[Index].kernel(Type));
}

const KernelTable table{kernel_of<DType::f16, 0>(), kernel_of<DType::f16, 1>(), kernel_of<DType::bf16, 0>(),
                        kernel_of<DType::bf16, 1>()};

}  // namespace
}  // namespace tileweft::detail::conv
