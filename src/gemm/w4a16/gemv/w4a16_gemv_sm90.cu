#include "gemm/common/gemv_parts.hpp"
#include "gemm/w4a16/gemv/params.hpp"
#include "gemm/w4a16/kernel/weight_reader.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/matrix.hpp"
#include "tileweft/detail/ptx/mma.hpp"

namespace tileweft::detail::w4a16 {
namespace {

using quant::WeightTile;

/// Warp-wide: copies a warp's units, one after the other, into its own warp tile of the stages.
class UnitLoader {
 public:
  TILEWEFT_DEVICE UnitLoader(const GemvParams& params, int warp_tile, int step, int units, int own_warp_tile)
      : params_(params),
        warp_tile_(warp_tile),
        units_(units),
        codes_at_(codes_of(own_warp_tile)),
        scales_at_(scales_of(own_warp_tile)),
        has_scales_(scales_at_ < params.weight_tile_bytes) {
    seek(step);
  }

  /// Closes a group of copies. If no unit is left, they read nothing.
  TILEWEFT_DEVICE void load_next(std::byte* stage) {
    constexpr int half = warp_size * sizeof(Vector);
    const auto copy = [&](int at, const std::byte* from, bool exists) {
      ptx::copy_async_once(*reinterpret_cast<Vector*>(stage + at), from, exists);
    };
    const bool is_left = units_-- > 0;
    copy(codes_at_, codes_, is_left);
    copy(codes_at_ + half, codes_ + half, is_left);
    if (has_scales_) copy(scales_at_, scales_, is_left);
    ptx::commit_copies();
    codes_ += params_.weight_tile_bytes;
    scales_ += params_.weight_tile_bytes;
    if (--steps_left_ > 0) return;
    ++warp_tile_;
    seek(0);
  }

  [[nodiscard]] TILEWEFT_DEVICE bool is_done() const { return units_ <= params_.x.lead; }

 private:
  TILEWEFT_DEVICE static int codes_of(int warp_tile) {
    return WeightTile::word_offset(warp_tile, ptx::lane_index(), 0);
  }

  /// A scale group of a warp tile is two vectors, or four with zero points.
  [[nodiscard]] TILEWEFT_DEVICE int scales_of(int warp_tile) const {
    const int shift = params_.weight_tile.has_zeros ? 2 : 1;
    const int group = ptx::lane_index() >> shift;
    return WeightTile::code_bytes +
           (((group * (WeightTile::warp_tiles - 1) + warp_tile) << shift) + ptx::lane_index()) * int{sizeof(Vector)};
  }

  TILEWEFT_DEVICE void seek(int step) {
    const std::int64_t line = warp_tile_ / unsigned{WeightTile::warp_tiles};
    const std::byte* const tile = params_.weight + (line * params_.steps.value() + step) * params_.weight_tile_bytes;
    codes_ = tile + codes_of(warp_tile_ & (WeightTile::warp_tiles - 1));
    scales_ = tile + scales_of(warp_tile_ & (WeightTile::warp_tiles - 1));
    steps_left_ = params_.steps.value() - step;
  }

  const GemvParams& params_;
  int warp_tile_;
  int units_;
  int codes_at_;
  int scales_at_;
  bool has_scales_;
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  int steps_left_ = 0;
};

/// The 4-bit GEMM for up to 8 tokens. Such a call lasts a few microseconds, so the kernel is built to start and end
/// quickly: it has no tensor map, no mbarrier and no sum across blocks.
///
/// A block keeps all of x in shared memory, and its warps take equal ranges of its units. Each warp loads its own
/// units, multiplies them with `mma.sync`, and leaves a sum for each warp tile that it has worked on. The block then
/// adds those sums in order of K.
template <Half Type>
struct Gemv {
  using Params = GemvParams;
  using Shared = GemvShared;

  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 2;  // The second is the next kernel's.

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const int first_warp_tile = ptx::block_index() * params.block_warp_tiles;
    const int warp_tiles = std::min(params.block_warp_tiles, params.warp_tiles - first_warp_tile);
    const int first_unit = warp * params.warp_units.value();
    const int warp_tile = params.steps.divide(first_unit);
    const Units units{warp_tile, first_unit - warp_tile * params.steps.value(),
                      std::min(params.warp_units.value(), warp_tiles * params.steps.value() - first_unit)};
    UnitLoader loader(params, first_warp_tile + warp_tile, units.step, units.count, warp % WeightTile::warp_tiles);

    const Prologue prologue(params.x, shared);
    const auto fill_stages = [&](int first, int end) {
      TILEWEFT_NO_UNROLL
      for (int stage = first; stage < end; ++stage) loader.load_next(stage_of(params, shared, warp, stage));
    };

    params.x.is_early ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();
    const int stages_before_x = params.x.is_early ? params.stages : 1;
    fill_stages(0, stages_before_x);
    prologue.load_norm_weights();
    ptx::wait_for_earlier_kernel();
    prologue.load_tokens();
    fill_stages(stages_before_x, params.stages);
    if (loader.is_done() && warp == 0) ptx::let_next_kernel_start();
    const int token = ptx::thread_index() >> params.token_thread_bits;
    const int output = 2 * (ptx::thread_index() & ((1 << params.token_thread_bits) - 1));
    const GemvPair first_pair(params.result,
                              output < warp_tiles * WeightTile::warp_tile_outputs ? token : most_gemv_tokens,
                              first_warp_tile * WeightTile::warp_tile_outputs + output);
    params.x.is_early ? ptx::wait_for_copies() : await_unit(params);
    ptx::sync_warp();
    prologue.finish();

    with_layout(params.weight_tile, [&]<int Runs, bool Zeros>() {
      multiply<Runs, Zeros>(params, shared, loader, units, warp, prologue.lane_start());
    });
    ptx::wait_for_copies();
    ptx::sync_block();
    if (token >= params.x.tokens) return;
    TILEWEFT_NO_UNROLL
    for (int next = output; next < warp_tiles * WeightTile::warp_tile_outputs; next += 2 << params.token_thread_bits) {
      const GemvPair pair =
          next == output ? first_pair
                         : GemvPair(params.result, token, first_warp_tile * WeightTile::warp_tile_outputs + next);
      pair.store(add_warps(params, shared, token, next));
    }
  }

 private:
  using Prologue = GemvPrologue<Type, Params::warps>;

  /// A warp's range of units.
  struct Units {
    int warp_tile;  ///< Within the block.
    int step;
    int count;
  };

  /// Waits for the oldest unit in flight. The instruction takes only a constant.
  template <int Stages = Params::early_stages>
  TILEWEFT_DEVICE static void await_unit(const Params& params) {
    if (params.stages <= Stages || Stages == Params::early_stages) ptx::wait_for_groups<Stages - 1>();
    if constexpr (Stages > Params::few_stages) await_unit<Stages - 1>(params);
  }

  TILEWEFT_DEVICE static std::byte* stage_of(const Params& params, Shared& shared, int warp, int stage) {
    return &shared.bytes[(warp / WeightTile::warp_tiles * params.stages + stage) * params.weight_tile_bytes];
  }

  /// The sums that `warp` leaves for `warp_tile`: 16 for each token.
  TILEWEFT_DEVICE static float* sums_of(const Params& params, Shared& shared, int warp, int warp_tile) {
    return reinterpret_cast<float*>(&shared.bytes[params.sums_at]) +
           (warp + warp_tile) * params.x.tokens * WeightTile::warp_tile_outputs;
  }

  template <int Runs, bool Zeros>
  TILEWEFT_DEVICE static void multiply(const Params& params, Shared& shared, UnitLoader& loader, Units units, int warp,
                                       const std::byte* own_x) {
    constexpr int step_bytes = 2 * WeightTile::depth;
    const int lane = ptx::lane_index();
    WeightReader<Type, Runs, Zeros> reader(params.weight_tile, warp % WeightTile::warp_tiles);
    std::byte* const first_stage = stage_of(params, shared, warp, 0);
    std::byte* const last_stage = stage_of(params, shared, warp, params.stages - 1);
    std::byte* stage = first_stage;
    TILEWEFT_NO_UNROLL
    for (; units.count > 0; ++units.warp_tile, units.step = 0) {
      const int steps = std::min(units.count, params.steps.value() - units.step);
      units.count -= steps;
      const std::byte* x = own_x + units.step * step_bytes;
      std::array<float, 4> sums{};
      TILEWEFT_NO_UNROLL
      for (int left = steps; left > 0; --left, x += step_bytes) {
        await_unit(params);
        ptx::sync_warp();
        reader.read(stage);
        ptx::sync_warp();
        loader.load_next(stage);
        // Any sooner, the next kernel's weights would only delay ours. It must follow the wait: see early_read.hpp.
        if (loader.is_done()) ptx::let_next_kernel_start();
        stage = stage == last_stage ? first_stage : stage + params.weight_tile_bytes;
        TILEWEFT_UNROLL
        for (int slice = 0; slice < WeightTile::slices; slice += 2) {
          const Fragment tokens =
              ptx::load_matrices(*reinterpret_cast<const Vector*>(x + slice * 2 * WeightTile::slice_depth));
          ptx::mma<Type>(sums.data(), reader.fragment(slice), tokens[0], tokens[1]);
          ptx::mma<Type>(sums.data(), reader.fragment(slice + 1), tokens[2], tokens[3]);
        }
      }
      auto* const pairs = reinterpret_cast<Packed<DType::f32, 2>*>(sums_of(params, shared, warp, units.warp_tile));
      TILEWEFT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int token = lane % 4 * 2 + i;
        if (token < params.x.tokens) pairs[token * 8 + lane / 4] = {{sums[i], sums[i + 2]}};
      }
    }
  }

  /// Adds up the warps' sums for two adjacent outputs, which count from the block's first.
  TILEWEFT_DEVICE static std::array<float, 2> add_warps(const Params& params, Shared& shared, int token, int output) {
    constexpr int width = WeightTile::warp_tile_outputs;
    const int warp_tile = output / width;
    const int first_warp = params.warp_units.divide(warp_tile * params.steps.value());
    const int terms = params.warp_units.divide((warp_tile + 1) * params.steps.value() - 1) + 1 - first_warp;
    const float* const from = sums_of(params, shared, first_warp, warp_tile) + token * width + output % width;
    std::array<float, 2> sums{};
    add_in_order<DType::f32, 8>(sums, terms, [&](int term) {
      return reinterpret_cast<const std::byte*>(from + term * params.x.tokens * width);
    });
    return {sums[0] * weight_unit(Type), sums[1] * weight_unit(Type)};
  }
};

const KernelTable table{describe<Gemv<Half::f16>>(GemvParams::kernel(DType::f16), {Tier::sm90}),
                        describe<Gemv<Half::bf16>>(GemvParams::kernel(DType::bf16), {Tier::sm90})};

}  // namespace
}  // namespace tileweft::detail::w4a16
