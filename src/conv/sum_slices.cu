#include "conv/scatter.hpp"
#include "kernels/describe.hpp"
#include "kernels/elements.hpp"
#include "kernels/streaming.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {
namespace {

/// A warp is cut into *ways*, which share the slices of some neighbouring quads of sums: each adds up every so many
/// slices in order, and a tree joins those. Beside the GEMM, L1 holds few lines, so a way reads whole ones if it can.
struct SumSlices : StreamingKernel {
  using Params = SumSlicesParams;
  using Quad = std::array<float, 4>;
  struct Shared {};

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    constexpr int warps = threads / warp_size;
    const int ways = 1 << params.ways_log2;
    const int way_lanes = warp_size >> params.ways_log2;
    const int way = ptx::lane_index() / way_lanes;
    ptx::let_next_kernel_start();
    ptx::wait_for_earlier_kernel();
    for (int first = (ptx::block_index() * warps + ptx::thread_index() / warp_size) * way_lanes; first < params.quads;
         first += ptx::block_count() * warps * way_lanes) {
      const int quad = first + ptx::lane_index() % way_lanes;
      const int line = params.row_quads.divide(quad);
      const int column = 4 * (quad - line * params.row_quads.value());
      std::byte* const from = params.partials.at(0, line, column) + way * params.slice_bytes;
      const auto term = [&](int i) { return from + i * (params.slice_bytes << params.ways_log2); };
      const int count = quad < params.quads ? (params.slices - way + ways - 1) >> params.ways_log2 : 0;
      Quad sums{};
      add_in_order<DType::f32, Params::depth>(sums, count, term);
      TILEWEFT_NO_UNROLL
      for (int mask = way_lanes; mask < warp_size; mask *= 2) {
        TILEWEFT_UNROLL
        for (float& sum : sums) sum += ptx::exchange(sum, mask);
      }
      if (quad < params.quads) finish(params, sums, line, column, way);
      ptx::sync_warp();
      // Eight lanes have read each cache line.
      TILEWEFT_NO_UNROLL
      for (int i = quad % 8; i < count && params.discards; i += 8) ptx::discard_line(term(i) - quad % 8 * sizeof(Quad));
    }
  }

  /// Every way has the sums.
  TILEWEFT_DEVICE static void finish(const Params& params, Quad sums, int line, int column, int way) {
    const int bundle = params.rows.divide(line);
    const int row = line - bundle * params.rows.value();
    TILEWEFT_UNROLL
    for (float& sum : sums) sum *= params.alpha;
    if (!params.scatters) {
      if (way == 0) store_neighbours(sums, params.output, bundle, row, column);
      return;
    }
    TILEWEFT_NO_UNROLL
    for (int i = way; i < 4; i += 1 << params.ways_log2) {
      const float even = i < 2 ? sums[0] : sums[2];
      const float odd = i < 2 ? sums[1] : sums[3];
      scatter(params.scatter, i % 2 == 0 ? even : odd, bundle, row, column + i);
    }
  }
};

const KernelTable table{describe<SumSlices>("sum_slices")};

}  // namespace
}  // namespace tileweft::detail
