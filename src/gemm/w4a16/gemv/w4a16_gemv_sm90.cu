#include "gemm/w4a16/gemv/params.hpp"
#include "gemm/w4a16/kernel/weight_reader.hpp"
#include "kernels/describe.hpp"
#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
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
  struct alignas(128) Shared {
    std::array<std::byte, Params::shared_bytes> bytes;
  };

  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 1;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const int first_warp_tile = ptx::block_index() * params.block_warp_tiles;
    const int warp_tiles = std::min(params.block_warp_tiles, params.warp_tiles - first_warp_tile);
    const int first_unit = warp * params.warp_units.value();
    const int warp_tile = params.steps.divide(first_unit);
    const Units units{warp_tile, first_unit - warp_tile * params.steps.value(),
                      std::min(params.warp_units.value(), warp_tiles * params.steps.value() - first_unit)};
    UnitLoader loader(params, first_warp_tile + warp_tile, units.step, units.count, warp % WeightTile::warp_tiles);

    ptx::wait_for_earlier_kernel();
    loader.load_next(stage_of(params, shared, warp, 0));
    load_x(params, shared);
    TILEWEFT_UNROLL
    for (int stage = 1; stage < Params::many_stages; ++stage) {
      if (stage < Params::few_stages || stage < params.stages) loader.load_next(stage_of(params, shared, warp, stage));
    }
    ptx::let_next_kernel_start();  // Only after the wait: early_read.hpp depends on this order.
    await_unit(params);
    ptx::sync_block();

    with_layout(params.weight_tile,
                [&]<int Runs, bool Zeros>() { multiply<Runs, Zeros>(params, shared, loader, units, warp); });
    ptx::wait_for_copies();
    finish(params, shared, first_warp_tile, warp_tiles);
  }

 private:
  /// A warp's range of units.
  struct Units {
    int warp_tile;  ///< Within the block.
    int step;
    int count;
  };

  /// Waits for the oldest unit in flight, and so for x too.
  TILEWEFT_DEVICE static void await_unit(const Params& params) {
    params.stages == Params::few_stages ? ptx::wait_for_groups<Params::few_stages - 1>()
                                        : ptx::wait_for_groups<Params::many_stages - 1>();
  }

  TILEWEFT_DEVICE static std::byte* stage_of(const Params& params, Shared& shared, int warp, int stage) {
    return &shared.bytes[(warp / WeightTile::warp_tiles * params.stages + stage) * params.weight_tile_bytes];
  }

  /// The sums that `warp` leaves for `warp_tile`: 16 for each token.
  TILEWEFT_DEVICE static float* sums_of(const Params& params, Shared& shared, int warp, int warp_tile) {
    return reinterpret_cast<float*>(&shared.bytes[params.sums_at]) +
           (warp + warp_tile) * params.tokens * WeightTile::warp_tile_outputs;
  }

  /// Closes a group of copies. The last step is filled up with zeros.
  TILEWEFT_DEVICE static void load_x(const Params& params, Shared& shared) {
    constexpr int vector = sizeof(Vector);
    TILEWEFT_NO_UNROLL
    for (int at = ptx::thread_index() * vector; at < params.x_pitch - vector; at += threads * vector) {
      const int bytes = std::min(std::max(params.x_bytes - at, 0), vector);
      const std::byte* from = params.x + (bytes > 0 ? at : 0);
      std::byte* to = &shared.bytes[params.x_at + at];
      TILEWEFT_NO_UNROLL
      for (int token = 0; token < params.tokens; ++token, from += params.x_row_bytes, to += params.x_pitch)
        ptx::copy_async_part(*reinterpret_cast<Vector*>(to), from, bytes);
    }
    ptx::commit_copies();
  }

  template <int Runs, bool Zeros>
  TILEWEFT_DEVICE static void multiply(const Params& params, Shared& shared, UnitLoader& loader, Units units,
                                       int warp) {
    constexpr int step_bytes = 2 * WeightTile::depth;
    const int lane = ptx::lane_index();
    WeightReader<Type, Runs, Zeros> reader(params.weight_tile, warp % WeightTile::warp_tiles);
    // Tokens past the last repeat it.
    const std::byte* const own_x =
        &shared.bytes[params.x_at + std::min(lane % 8, params.tokens - 1) * params.x_pitch + lane / 8 * 16];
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
        if (token < params.tokens) pairs[token * 8 + lane / 4] = {{sums[i], sums[i + 2]}};
      }
    }
  }

  /// Adds up the warps' sums, and does the epilogue. Two warps take each token.
  TILEWEFT_DEVICE static void finish(const Params& params, Shared& shared, int first_warp_tile, int warp_tiles) {
    constexpr int width = WeightTile::warp_tile_outputs;
    constexpr int token_threads = threads / Params::most_tokens;
    const Matrix& y = params.output.matrix;
    const int token = ptx::thread_index() / token_threads;
    const int outputs =
        token < params.tokens ? std::min(warp_tiles * width, static_cast<int>(y.columns) - first_warp_tile * width) : 0;
    ptx::sync_block();
    TILEWEFT_NO_UNROLL
    for (int output = ptx::thread_index() % token_threads; output < outputs; output += token_threads) {
      const int warp_tile = output / width;
      const int first_warp = params.warp_units.divide(warp_tile * params.steps.value());
      const int terms = params.warp_units.divide((warp_tile + 1) * params.steps.value() - 1) + 1 - first_warp;
      const float* const from = sums_of(params, shared, first_warp, warp_tile) + token * width + output % width;
      std::array<float, 1> sum{};
      add_in_order<DType::f32, 8>(sum, terms, [&](int term) {
        return reinterpret_cast<const std::byte*>(from + term * params.tokens * width);
      });
      store_element(sum[0], params.alpha * weight_unit(Type), params.output, params.function,
                    {first_warp_tile * width + output, token, 0});
    }
  }
};

const KernelTable table{describe<Gemv<Half::f16>>(GemvParams::kernel(DType::f16), {Tier::sm90}),
                        describe<Gemv<Half::bf16>>(GemvParams::kernel(DType::bf16), {Tier::sm90})};

}  // namespace
}  // namespace tileweft::detail::w4a16
