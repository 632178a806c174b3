#include "gemm/common/gemv_parts.hpp"
#include "gemm/dense/gemv/params.hpp"
#include "kernels/describe.hpp"
#include "kernels/mainloop/pipeline.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/mma.hpp"
#include "tileweft/detail/ptx/tma.hpp"

namespace tileweft::detail::dense {
namespace {

/// The dense GEMM for up to 8 tokens, which only has to keep memory busy. A block streams consecutive rows of the
/// weight, and multiplies them by the tokens with `mma.sync`:
///
///     warps 0-7   consumers   for each band and step: each multiplies every eighth slice of the stage
///     warp 8      producer    copies the rows of each step into a ring of stages
///     warp 9      epilogue    for each band: adds the consumers' sums in order, and stores
template <Half Type>
struct Gemv {
  using Params = GemvParams;
  using Shared = GemvShared;

  static constexpr int threads = (Params::consumers + 2) * warp_size;
  static constexpr int blocks_per_sm = 3;  // It keeps the registers under half of the SM's, for the next kernel.

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const int block = ptx::block_index();
    const int first = block * params.block_bands + std::min(block, params.longer_blocks);
    const Bands bands{first, first + params.block_bands + (block < params.longer_blocks ? 1 : 0)};
    if (warp == Params::consumers && ptx::elect_one()) {
      control(shared).weights.init(1, Params::consumers);
      control(shared).sums.init(Params::consumers, 1);
      ptx::fence_barrier_init();
    }
    ptx::sync_block();
    params.x.is_early ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();
    if (warp < Params::consumers) return consume(params, shared, bands, warp);
    warp == Params::consumers ? produce(params, shared, bands) : finish(params, shared, bands);
  }

 private:
  using Ring = Pipeline<Params::most_stages>;
  using Handover = Pipeline<2>;
  /// Lane l has token l / 4, and outputs 2 * (l % 4) and the next.
  using LaneSums = Packed<DType::f32, 2>;

  struct Control {
    std::array<std::array<std::array<LaneSums, warp_size>, Params::consumers>, 2> lane_sums;
    Ring weights;
    Handover sums;
  };
  static_assert(sizeof(Control) <= Params::control_bytes);

  struct Bands {
    int begin;
    int end;
  };

  TILEWEFT_DEVICE static Control& control(Shared& shared) { return reinterpret_cast<Control&>(shared); }

  TILEWEFT_DEVICE static std::byte* row_in(const Params& params, Shared& shared, int stage, int row) {
    return &shared.bytes[Params::control_bytes + stage * params.stage_bytes() + row * (params.step_bytes + 16)];
  }

  /// Lane i copies row i. A row past the last is left as it was, and feeds only sums that are never stored.
  TILEWEFT_DEVICE static void produce(const Params& params, Shared& shared, Bands bands) {
    Ring& ring = control(shared).weights;
    const int lane = ptx::lane_index();
    Ring::Cursor cursor;
    int left = (bands.end - bands.begin) * params.steps;
    TILEWEFT_NO_UNROLL
    for (int band = bands.begin; band < bands.end; ++band) {
      const int rows = std::min(params.outputs - band * Params::band_outputs, int{Params::band_outputs});
      const int output = band * Params::band_outputs + lane;
      const std::byte* const row = params.weight + output / 2 * params.pair_bytes + output % 2 * params.odd_bytes;
      TILEWEFT_NO_UNROLL
      for (int at = 0; at < params.x.bytes; at += params.step_bytes, cursor.advance(params.stages)) {
        const int bytes = std::min(params.step_bytes, params.x.bytes - at);
        ring.wait_until_empty(cursor);
        if (lane == 0) ptx::arrive_expecting(ring.full[cursor.stage], rows * bytes);
        ptx::sync_warp();
        if (lane < rows)
          ptx::bulk_copy(row_in(params, shared, cursor.stage, lane), row + at, bytes, ring.full[cursor.stage], true);
        ptx::sync_warp();
        if (--left <= params.x.lead && (bands.end - bands.begin) * params.steps - left > params.stages)
          ptx::let_next_kernel_start();
      }
    }
    // Any sooner, the next kernel's weights would only delay ours.
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
  }

  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, Bands bands, int warp) {
    constexpr int slice_bytes = 2 * Params::slice_depth;
    Control& barriers = control(shared);
    const int lane = ptx::lane_index();
    const GemvPrologue<Type, Params::consumers> prologue(params.x, shared);
    prologue.load_norm_weights();
    ptx::wait_for_earlier_kernel();
    prologue.load_tokens();
    ptx::wait_for_copies();
    ptx::sync_warp();
    prologue.finish();

    const std::byte* const own_x = prologue.lane_start();
    Ring::Cursor cursor;
    Handover::Cursor turn;
    TILEWEFT_NO_UNROLL
    for (int band = bands.begin; band < bands.end; ++band, turn.advance()) {
      std::array<float, 4> sums{};
      TILEWEFT_NO_UNROLL
      for (int at = 0; at < params.x.bytes; at += params.step_bytes, cursor.advance(params.stages)) {
        const int bytes = std::min(params.step_bytes, params.x.bytes - at);
        const std::byte* const own_row = row_in(params, shared, cursor.stage, lane % 8) + lane / 8 * sizeof(Vector);
        barriers.weights.wait_until_full(cursor);
        ptx::sync_warp();
        for (int slice = warp * slice_bytes; slice < bytes; slice += Params::consumers * slice_bytes) {
          const Fragment x = ptx::load_matrices(*reinterpret_cast<const Vector*>(own_x + at + slice));
          const Fragment weights = ptx::load_matrices(*reinterpret_cast<const Vector*>(own_row + slice));
          ptx::mma<Type>(sums.data(), {x[0], 0, x[1], 0}, weights[0], weights[1]);
          ptx::mma<Type>(sums.data(), {x[2], 0, x[3], 0}, weights[2], weights[3]);
        }
        arrive_as_warp(barriers.weights.empty[cursor.stage]);
      }
      barriers.sums.wait_until_empty(turn);
      barriers.lane_sums[turn.stage][warp][lane] = {{sums[0], sums[1]}};
      arrive_as_warp(barriers.sums.full[turn.stage]);
    }
  }

  TILEWEFT_DEVICE static void finish(const Params& params, Shared& shared, Bands bands) {
    Control& barriers = control(shared);
    const int lane = ptx::lane_index();
    ptx::wait_for_earlier_kernel();
    Handover::Cursor turn;
    TILEWEFT_NO_UNROLL
    for (int band = bands.begin; band < bands.end; ++band, turn.advance()) {
      const GemvPair pair(params.result, lane / 4, band * Params::band_outputs + lane % 4 * 2);
      barriers.sums.wait_until_full(turn);
      std::array<float, 2> sums{};
      add_in_order<DType::f32, Params::consumers>(sums, Params::consumers, [&](int consumer) {
        return reinterpret_cast<const std::byte*>(&barriers.lane_sums[turn.stage][consumer][lane]);
      });
      pair.store(sums);
      arrive_as_warp(barriers.sums.empty[turn.stage]);
    }
  }

  TILEWEFT_DEVICE static void arrive_as_warp(Mbarrier& barrier) {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::arrive(barrier);
    ptx::sync_warp();
  }
};

const KernelTable table{describe<Gemv<Half::f16>>(GemvParams::kernel(DType::f16), {Tier::sm90}),
                        describe<Gemv<Half::bf16>>(GemvParams::kernel(DType::bf16), {Tier::sm90})};

}  // namespace
}  // namespace tileweft::detail::dense
