#include "conv/params.hpp"
#include "kernels/describe.hpp"
#include "kernels/elements.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {
namespace {

/// Neighbouring lanes share the slices of eight sums: each adds up every so many in order, and a tree joins those.
struct SumSlices : StreamingKernel {
  using Params = SumSlicesParams;
  struct Shared {};
  static constexpr int blocks_per_sm = Params::blocks_per_sm;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const Matrix& partials = params.partials;
    const int ways = 1 << params.ways_log2;
    const int way = ptx::thread_index() & (ways - 1);
    const std::int64_t row_octets = partials.columns / 8;
    const std::int64_t octets = partials.batches * partials.rows * row_octets;
    const std::int64_t slice_bytes = partials.batches * partials.rows * partials.row_stride * size_of(DType::f32);
    const std::int64_t block_octets = threads >> params.ways_log2;
    ptx::let_next_kernel_start();
    for (std::int64_t first = ptx::block_index() * block_octets; first < octets;
         first += ptx::block_count() * block_octets) {
      const std::int64_t octet = first + (ptx::thread_index() >> params.ways_log2);
      const std::int64_t line = octet / row_octets;
      const auto bundle = static_cast<int>(line / partials.rows);
      const auto row = static_cast<int>(line - bundle * partials.rows);
      const auto column = static_cast<int>(8 * (octet - line * row_octets));
      const std::byte* from = partials.data + (line * partials.row_stride + column) * size_of(DType::f32);
      Octet sums{};
      ptx::wait_for_earlier_kernel();
      const int count = octet < octets ? (params.slices - way + ways - 1) >> params.ways_log2 : 0;
      add_in_order<DType::f32, 4>(sums, count, [&](int i) { return from + (i * ways + way) * slice_bytes; });
      for (int mask = 1; mask < ways; mask *= 2) {
        TILEWEFT_UNROLL
        for (int i = 0; i < 8; ++i) sums[i] += ptx::exchange(sums[i], mask);
      }
      if (way == 0 && octet < octets) finish(params, sums, bundle, row, column);
      ptx::sync_warp();
    }
  }

  TILEWEFT_DEVICE static void finish(const Params& params, Octet sums, int bundle, int row, int column) {
    TILEWEFT_UNROLL
    for (int i = 0; i < 8; ++i) sums[i] *= params.alpha;
    if (!params.scatters) return store_octet(sums, params.output, bundle, row, column);
    const bool swapped = params.scatter.swapped;
    TILEWEFT_UNROLL
    for (int i = 0; i < 8; ++i)
      scatter(params.scatter, sums[i], bundle, swapped ? column + i : row, swapped ? row : column + i);
  }

  /// Drops the sums of padding, and those that pair one group's filter with another's channel.
  TILEWEFT_DEVICE static void scatter(const Params::Scatter& to, float sum, int bundle, int bundle_filter, int place) {
    const int walked_tap = to.tap_columns.divide(place);
    const int in_line = place - walked_tap * to.tap_columns.value();
    const int window_tap = to.window_pitch.divide(in_line);
    const int in_pixel = in_line - window_tap * to.window_pitch.value();
    const int folded_tap = to.bundle_channels.divide(in_pixel);
    const auto group_channels = static_cast<int>(to.dw.first.columns);
    const int channel =
        in_pixel - folded_tap * to.bundle_channels.value() - to.group_filters.divide(bundle_filter) * group_channels;
    const int filter = bundle * to.bundle_filters + bundle_filter;
    const int tap = walked_tap * to.folded_taps + folded_tap;
    const int r = to.has_windows ? tap : to.taps_of_row.divide(tap);
    const int s = to.has_windows ? window_tap : tap - r * to.taps_of_row.value();
    if (bundle_filter >= to.bundle_filters || filter >= to.dw.layers || in_line >= to.line) return;
    if (folded_tap >= to.folded_taps || r >= to.dw.first.batches || channel < 0 || channel >= group_channels) return;
    const auto at = [&](const Stack& weights) { return weights[filter].at(r, s, channel); };
    if (to.c.first.data != nullptr)
      with_type(to.c.first.dtype, [&]<DType Type>() { sum += to.beta * Packed<Type, 1>::load(at(to.c))[0]; });
    with_type(to.dw.first.dtype, [&]<DType Type>() { Packed<Type, 1>::store(at(to.dw), &sum); });
  }
};

const KernelTable table{describe<SumSlices>("sum_slices")};

}  // namespace
}  // namespace tileweft::detail
