#include "gemm/dense/params.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "kernels/tile/elements.hpp"
#include "kernels/tile/scan.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::dense {
namespace {

/// Completes the tiles that stream-K cut into more than two pieces. A thread takes a *quad*: the two columns in two
/// rows that a lane of the GEMM stored as one vector. With many pieces, `teams` threads take the same quad. Each adds
/// every `teams`th piece in order, and a shuffle tree adds their totals.
struct FixUp : StreamingKernel {
  using Params = FixUpParams;
  using Quad = std::array<float, 4>;
  struct Shared {};

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    ptx::let_next_kernel_start();
    const int team_lanes = warp_size >> params.teams_log2;
    const int team = ptx::lane_index() >> (5 - params.teams_log2);
    const int terms = (params.schedule.stream_k.pieces - team + (1 << params.teams_log2) - 1) >> params.teams_log2;
    TILEWEFT_NO_UNROLL
    for (int first = (ptx::block_index() * threads + ptx::thread_index()) / warp_size * team_lanes;
         first < params.quads; first += ptx::block_count() * threads >> params.teams_log2) {
      const int quad = first + (ptx::lane_index() & (team_lanes - 1));
      const Coordinates at = place_of(params, quad);
      const bool exists = at.outer < params.output.matrix.rows && at.inner < params.output.matrix.columns;
      Quad sums{};
      ptx::wait_for_earlier_kernel();
      add_in_order<DType::f32, Params::depth>(sums, exists ? terms : 0, [&](int term) {
        const int piece = team + (term << params.teams_log2);
        return reinterpret_cast<const std::byte*>(params.partials + (piece * params.quads + quad));
      });
      warp::add_teams(sums, team_lanes);
      if (exists && team == 0) finish(params, sums, at);
      ptx::sync_warp();
    }
    ptx::wait_for_earlier_kernel();
  }

  /// The (column, row, batch) of a quad's first value. See `StreamKEpilogue` and `PartialSums` for the order.
  TILEWEFT_DEVICE static Coordinates place_of(const Params& params, int quad) {
    const Tiling& tiling = params.schedule.tiling;
    const int lane = quad % warp_size;
    const int accumulator = params.accumulator_vectors.divide(quad / warp_size);
    const int vector = quad / warp_size - accumulator * params.accumulator_vectors.value();
    const int number = params.cluster_accumulators.divide(accumulator);
    const int cluster_row = (accumulator - number * params.cluster_accumulators.value()) * Hopper::warp_rows;
    const int block = cluster_row / (tiling.rows == Hopper::rows ? int{Hopper::rows} : int{Hopper::short_rows});
    const Tile tile = tile_of(params.schedule, number, {tiling, block});
    return {tile.column + vector * 8 + lane % 4 * 2, tile.row + cluster_row - block * tiling.rows + lane / 4,
            tile.batch};
  }

  TILEWEFT_DEVICE static void finish(const Params& params, Quad& sums, Coordinates at) {
    const auto for_each_value = [&](const Matrix& matrix, const auto& action) {
      with_type(matrix.dtype, [&]<DType Type>() {
        TILEWEFT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int row = at.outer + i / 2 * 8;
          const int column = at.inner + i % 2;
          if (row < params.output.matrix.rows && column < params.output.matrix.columns)
            action(Packed<Type, 1>{}, matrix.at(at.batch, row, column), i);
        }
      });
    };
    const auto read = [&](const Addend& addend, const auto& add) {
      for_each_value(addend.matrix, [&](auto element, std::byte* from, int i) { add(i, element.load(from)[0]); });
    };
    apply_epilogue(sums, params.alpha, params.output, read, params.function);
    for_each_value(params.output.matrix, [&](auto element, std::byte* to, int i) { element.store(to, &sums[i]); });
  }
};

const KernelTable table{describe<FixUp>(std::string(fix_up_name), {Tier::sm90})};

}  // namespace
}  // namespace tileweft::detail::dense
