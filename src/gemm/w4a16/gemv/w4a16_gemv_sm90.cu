#include "gemm/common/gemv_parts.hpp"
#include "gemm/w4a16/gemv/unit.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The 4-bit GEMM for up to 8 tokens. Such a call lasts a few microseconds, so the kernel is built to start and end
/// quickly: it has no tensor map and no sum across blocks.
///
/// A block keeps all of x in shared memory, and its warps take equal ranges of its units. Each warp loads its own
/// units, multiplies them with `mma.sync`, and leaves a sum for each warp tile that it has worked on. The block then
/// adds those sums in order of K.
template <Half Type, GemvForm Form>
struct Gemv {
  using Params = GemvParams;
  using Shared = GemvShared;

  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 1;
  static constexpr bool is_alone = Form == GemvForm::alone;
  static constexpr bool has_norm = Form == GemvForm::with_norm;
  static constexpr int register_limit = is_alone ? 0 : SmHalf::of(has_norm).register_limit(threads);

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    claim_registers<register_limit>();
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const int first_warp_tile = ptx::block_index() * params.block_warp_tiles;
    const int warp_tiles = std::min(params.block_warp_tiles, params.warp_tiles - first_warp_tile);
    const int first_unit = warp * params.warp_units.value();
    const int warp_tile = params.steps.divide(first_unit);
    const Units units{warp_tile, first_unit - warp_tile * params.steps.value(),
                      std::min(params.warp_units.value(), warp_tiles * params.steps.value() - first_unit)};
    UnitLoader loader(params, first_warp_tile + warp_tile, units.step, units.count, warp % WeightTile::warp_tiles);

    const Prologue prologue(params.x, shared);
    if constexpr (is_alone) {
      start_alone(params, shared, loader, prologue, warp);
    } else {
      start_in_layer(params, shared, loader, prologue, warp);
    }
    ptx::sync_warp();
    prologue.finish();

    with_layout(params.weight_tile, [&]<int Runs, bool Zeros>() {
      multiply<Runs, Zeros>(params, shared, loader, units, warp, prologue.lane_start());
    });
    ptx::wait_for_copies();
    finish(params, shared, first_warp_tile, warp_tiles);
  }

 private:
  using Prologue = GemvPrologue<Type, Params::warps, has_norm>;

  /// A warp's range of units.
  struct Units {
    int warp_tile;  ///< Within the block.
    int step;
    int count;
  };

  /// These two fill the stages, and return once this thread's part of x and of the first unit has landed.
  TILEWEFT_DEVICE static void start_alone(const Params& params, Shared& shared, UnitLoader& loader,
                                          const Prologue& prologue, int warp) {
    ptx::wait_for_earlier_kernel();
    loader.load_next(stage_of(params, shared, warp, 0));
    prologue.load_tokens();
    TILEWEFT_UNROLL
    for (int stage = 1; stage < Params::many_stages; ++stage) {
      if (stage < Params::few_stages || stage < params.stages) loader.load_next(stage_of(params, shared, warp, stage));
    }
    ptx::let_next_kernel_start();  // Only after the wait: early_read.hpp depends on this order.
    await_unit(params);
  }

  TILEWEFT_DEVICE static void start_in_layer(const Params& params, Shared& shared, UnitLoader& loader,
                                             const Prologue& prologue, int warp) {
    Mbarrier& landed = reinterpret_cast<Mbarrier*>(&shared.bytes[params.barriers_at])[warp];
    if (ptx::lane_index() == 0) {
      ptx::init(landed, gemv_early_stages);
      ptx::fence_barrier_init();
    }
    ptx::sync_warp();
    params.x.is_early ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();
    TILEWEFT_NO_UNROLL
    for (int stage = 0; stage < gemv_early_stages; ++stage)
      loader.load_next_in_bulk(stage_of(params, shared, warp, stage), landed);
    prologue.load_norm_weights();
    ptx::wait_for_earlier_kernel();
    prologue.load_tokens();
    if (loader.is_nearly_done() && warp == 0) ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (int stage = gemv_early_stages; stage < Params::stages_of(Form); ++stage)
      loader.load_next(stage_of(params, shared, warp, stage));
    ptx::wait_for_groups<Params::stages_of(Form) - gemv_early_stages>();
    ptx::wait(landed, 0);
  }

  /// Waits for the oldest unit in flight.
  TILEWEFT_DEVICE static void await_unit(const Params& params) {
    if constexpr (is_alone) {
      params.stages == Params::few_stages ? ptx::wait_for_groups<Params::few_stages - 1>()
                                          : ptx::wait_for_groups<Params::many_stages - 1>();
    } else {
      ptx::wait_for_groups<Params::stages_of(Form) - 1>();
    }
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
    constexpr bool is_exact = !is_alone && Runs == 1;
    constexpr float unit = is_exact ? Dequantizer<Type, true>::difference_unit : weight_unit(Type);
    constexpr int step_bytes = 2 * WeightTile::depth;
    const int lane = ptx::lane_index();
    WeightReader<Type, Runs, Zeros> reader(params.weight_tile, warp % WeightTile::warp_tiles);
    std::byte* const first_stage = stage_of(params, shared, warp, 0);
    std::byte* const last_stage = stage_of(params, shared, warp, params.stages - 1);
    std::byte* stage = first_stage;
    const std::byte* x = own_x + units.step * step_bytes;
    int steps = std::min(units.count, params.steps.value() - units.step);
    auto* pairs = reinterpret_cast<Packed<DType::f32, 2>*>(sums_of(params, shared, warp, units.warp_tile)) +
                  lane % 4 * 16 + lane / 4;
    TILEWEFT_NO_UNROLL
    for (; steps > 0; steps = std::min(units.count, params.steps.value()), x -= params.steps.value() * step_bytes,
                      pairs += params.x.tokens * 8) {
      units.count -= steps;
      UnitSums sums{};
      TILEWEFT_NO_UNROLL
      for (; steps > 0; --steps, x += step_bytes) {
        await_unit(params);
        ptx::sync_warp();
        reader.read(stage);
        ptx::sync_warp();
        loader.load_next(stage);
        if (!is_alone && loader.is_nearly_done()) ptx::let_next_kernel_start();
        stage = stage == last_stage ? first_stage : stage + params.weight_tile_bytes;
        if constexpr (is_exact) {
          multiply_exact(sums, reader, x);
        } else {
          multiply_slices<Type>(sums, sums, x, [&](int slice) { return reader.fragment(slice); });
        }
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (lane % 4 * 2 + i < params.x.tokens) pairs[i * 8] = {{sums[i] * unit, sums[i + 2] * unit}};
      }
    }
  }

  /// The epilogue. A thread loads its first addends before the barrier.
  TILEWEFT_DEVICE static void finish(const Params& params, Shared& shared, int first_warp_tile, int warp_tiles) {
    const int first = first_warp_tile * WeightTile::warp_tile_outputs;
    const int token = ptx::thread_index() >> params.token_thread_bits;
    const int outputs = token < params.x.tokens ? warp_tiles * WeightTile::warp_tile_outputs : 0;
    const int own = 2 * (ptx::thread_index() & ((1 << params.token_thread_bits) - 1));
    const GemvPair first_pair(params.result, own < outputs ? token : most_gemv_tokens, first + own);
    ptx::sync_block();
    TILEWEFT_NO_UNROLL
    for (int output = own; output < outputs; output += 2 << params.token_thread_bits) {
      const GemvPair pair = output == own ? first_pair : GemvPair(params.result, token, first + output);
      pair.store(add_warps(params, shared, token, output));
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
    return sums;
  }
};

template <DType Type, GemvForm Form>
Kernel describe_gemv() {
  return describe<Gemv<Packed<Type, 2>::half, Form>>(GemvParams::kernel(Type, Form), {Tier::sm90});
}

const KernelTable table{
    describe_gemv<DType::f16, GemvForm::alone>(),     describe_gemv<DType::bf16, GemvForm::alone>(),
    describe_gemv<DType::f16, GemvForm::in_layer>(),  describe_gemv<DType::bf16, GemvForm::in_layer>(),
    describe_gemv<DType::f16, GemvForm::with_norm>(), describe_gemv<DType::bf16, GemvForm::with_norm>()};

}  // namespace
}  // namespace tileweft::detail::w4a16
