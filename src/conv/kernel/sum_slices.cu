#include "conv/kernel/scatter.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "kernels/tile/elements.hpp"
#include "kernels/tile/scan.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::conv {
namespace {

/// The split-K reduction. A warp is divided into *teams*, which work on the same neighbouring *quads* (four partial
/// sums each). With n teams, each adds up every nth slice in order, and a shuffle tree adds the teams' totals. Beside
/// the GEMM, L1 holds few lines, so a team reads whole lines if it can. There are also few warps, and a lone warp takes
/// a third of a microsecond for a hundred instructions. So the usual output, a flat one, has loops of its own.
struct SumSlices : StreamingKernel {
  using Params = SumSlicesParams;
  using Quad = std::array<float, 4>;
  struct Shared {};
  static constexpr int quad_bytes = sizeof(Quad);

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    ptx::let_next_kernel_start();
    if (!params.is_flat) {
      add_up<1>(params, [&](const Quad& sums, int quad, int team) { finish(params, sums, quad, team); });
    } else {
      with_type(params.output.matrix.dtype, [&]<DType Type>() {
        const auto store = [&](const Quad& sums, int quad, int team) {
          const auto [line, column] = place_of(params, quad);
          const unsigned index = line * static_cast<unsigned>(params.output.matrix.columns) + column;
          if (team == 0)
            Packed<Type, 4>::store(params.output.matrix.data + std::size_t{index} * size_of(Type), sums.data());
        };
        if (params.slices <= Params::depth / 4) return add_up<4>(params, store);
        if (params.slices <= Params::depth / 2) return add_up<2>(params, store);
        add_up<1>(params, store);
      });
    }
    ptx::wait_for_earlier_kernel();
  }

  /// With few slices there is one team, and a lane takes several `Quads` at once, to have as many loads in flight.
  template <int Quads, class Finish>
  TILEWEFT_DEVICE static void add_up(const Params& params, const Finish& finish) {
    constexpr int warps = threads / warp_size;
    const int teams_log2 = Quads > 1 ? 0 : params.teams_log2;
    const int team_lanes = warp_size >> teams_log2;
    const int team = ptx::lane_index() / team_lanes;
    const int count = (params.slices - team + (1 << teams_log2) - 1) >> teams_log2;
    const std::int64_t next_term = params.slice_bytes << teams_log2;
    TILEWEFT_NO_UNROLL
    for (int first = (ptx::block_index() * warps + ptx::thread_index() / warp_size) * Quads * team_lanes;
         first < params.quads; first += ptx::block_count() * warps * Quads * team_lanes) {
      const int quad = first + ptx::lane_index() % team_lanes;
      std::byte* const from = params.partials + team * params.slice_bytes + quad * std::int64_t{quad_bytes};
      const auto exists = [&](int i) { return quad + i * warp_size < params.quads; };
      ptx::wait_for_earlier_kernel();
      std::array<Quad, Quads> sums = add<Quads>(from, next_term, count, exists);
      warp::add_teams(sums[0], team_lanes);
      TILEWEFT_UNROLL
      for (int i = 0; i < Quads; ++i) {
        TILEWEFT_UNROLL
        for (float& sum : sums[i]) sum *= params.alpha;
        if (exists(i)) finish(sums[i], quad + i * warp_size, team);
      }
      if (!params.discards) continue;
      ptx::sync_warp();
      // Eight lanes have read each cache line.
      const int own = quad % 8 % Quads;
      std::byte* const line = from + (own * warp_size - quad % 8) * quad_bytes;
      TILEWEFT_NO_UNROLL
      for (int term = quad % 8 / Quads; term < count && exists(own); term += 8 / Quads)
        ptx::discard_line(line + term * next_term);
    }
  }

  /// The quads are a warp's width apart, and have `count` terms each.
  template <int Quads, class Exists>
  TILEWEFT_DEVICE static std::array<Quad, Quads> add(const std::byte* from, std::int64_t next_term, int count,
                                                     const Exists& exists) {
    using Term = Packed<DType::f32, 4>;
    std::array<Quad, Quads> sums{};
    TILEWEFT_NO_UNROLL
    for (int left = count; left > 0; left -= Params::depth / Quads) {
      std::array<Term, Params::depth> terms{};
      TILEWEFT_UNROLL
      for (int i = 0; i < Params::depth; ++i) {
        if (i / Quads < left && exists(i % Quads)) terms[i] = Term::load(from + i % Quads * warp_size * quad_bytes);
        if (i % Quads == Quads - 1) from += next_term;
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < 4 * Params::depth; ++i) sums[i / 4 % Quads][i % 4] += terms[i / 4][i % 4];
    }
    return sums;
  }

  struct Place {
    int line;  ///< Among the rows of all bundles.
    int column;
  };

  TILEWEFT_DEVICE static Place place_of(const Params& params, int quad) {
    const int band = params.band_quads.divide(quad);
    const int pair = (quad - band * params.band_quads.value()) >> 1;
    return {(band << params.band_log2) + (pair & ((1 << params.band_log2) - 1)),
            (pair >> params.band_log2) * patch_columns + (quad & 1) * 4};
  }

  /// The general epilogue. All teams hold the totals, so they share the scattered stores.
  TILEWEFT_DEVICE static void finish(const Params& params, const Quad& sums, int quad, int team) {
    const auto [line, column] = place_of(params, quad);
    const int bundle = params.rows.divide(line);
    const int row = line - bundle * params.rows.value();
    if (!params.scatters) {
      if (team == 0 && row < params.output.matrix.rows) store_neighbours(sums, params.output, bundle, row, column);
      return;
    }
    TILEWEFT_NO_UNROLL
    for (int i = team; i < 4; i += 1 << params.teams_log2) {
      const float even = i < 2 ? sums[0] : sums[2];
      const float odd = i < 2 ? sums[1] : sums[3];
      scatter(params.scatter, i % 2 == 0 ? even : odd, bundle, row, column + i);
    }
  }
};

const KernelTable table{describe<SumSlices>("sum_slices")};

}  // namespace
}  // namespace tileweft::detail::conv
