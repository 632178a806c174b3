#include "gemm/w4a16/gemv/block.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The units of a plain weight, for a `UnitLoader`.
struct OneWeight {
  const GemvParams& params;
  int warp_tile;

  [[nodiscard]] TILEWEFT_DEVICE UnitRun run_at(int step) const {
    const std::int64_t line = warp_tile / unsigned{WeightTile::warp_tiles};
    return {params.weight + (line * params.steps.value() + step) * params.weight_tile_bytes,
            warp_tile & (WeightTile::warp_tiles - 1), params.steps.value() - step};
  }
  TILEWEFT_DEVICE UnitRun next_run() {
    ++warp_tile;
    return run_at(0);
  }
  static constexpr bool has_units() { return true; }
};

/// The 4-bit GEMM for up to 8 tokens. Such a call lasts a few microseconds, so the kernel is built to start and end
/// quickly: it has no tensor map and no sum across blocks.
/// A block keeps all of x in shared memory.
template <Half Type, GemvForm Form, class Block = GemvBlock<Type, Form>>
struct Gemv : Block {
  using Params = GemvParams;
  using Shared = GemvShared;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    claim_registers<Block::register_limit>();
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const int first_warp_tile = ptx::block_index() * params.block_warp_tiles;
    const int warp_tiles = std::min(params.block_warp_tiles, params.warp_tiles - first_warp_tile);
    const Units units = Units::of(params, warp, warp_tiles);
    Loader loader(params, {params, first_warp_tile + units.warp_tile}, units.step, units.count,
                  warp % WeightTile::warp_tiles);

    const Prologue prologue(params.x, shared);
    if constexpr (Block::is_alone) {
      start_alone(params, shared, loader, prologue, warp);
    } else {
      start_in_layer(params, shared, loader, prologue, warp);
    }
    ptx::sync_warp();
    prologue.finish();

    with_layout(params.weight_tile, [&]<int Runs, bool Zeros>() {
      Block::multiply(params, shared, loader,
                      WeightReader<Type, Runs, Zeros>(params.weight_tile, warp % WeightTile::warp_tiles), units, warp,
                      prologue.lane_start());
    });
    ptx::wait_for_copies();
    finish(params, shared, first_warp_tile, warp_tiles);
  }

 private:
  using Prologue = GemvPrologue<Type, Params::warps, Block::has_norm>;
  using Loader = UnitLoader<OneWeight>;

  /// These two fill the stages, and return once this thread's part of x and of the first unit has landed.
  TILEWEFT_DEVICE static void start_alone(const Params& params, Shared& shared, Loader& loader,
                                          const Prologue& prologue, int warp) {
    ptx::wait_for_earlier_kernel();
    loader.load_next(Block::stage_of(params, shared, warp, 0));
    prologue.load_tokens();
    TILEWEFT_UNROLL
    for (int stage = 1; stage < Params::many_stages; ++stage) {
      if (stage < Params::few_stages || stage < params.stages)
        loader.load_next(Block::stage_of(params, shared, warp, stage));
    }
    ptx::let_next_kernel_start();  // Only after the wait: early_read.hpp depends on this order.
    Block::await_unit(params);
  }

  TILEWEFT_DEVICE static void start_in_layer(const Params& params, Shared& shared, Loader& loader,
                                             const Prologue& prologue, int warp) {
    Mbarrier& landed = Block::new_barrier(params, shared, warp, gemv_early_stages);
    params.x.is_early ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();
    TILEWEFT_NO_UNROLL
    for (int stage = 0; stage < gemv_early_stages; ++stage)
      loader.load_next_in_bulk(Block::stage_of(params, shared, warp, stage), landed);
    prologue.load_norm_weights();
    ptx::wait_for_earlier_kernel();
    prologue.load_tokens();
    if (loader.is_nearly_done() && warp == 0) ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (int stage = gemv_early_stages; stage < Params::stages_of(Form); ++stage)
      loader.load_next(Block::stage_of(params, shared, warp, stage));
    ptx::wait_for_groups<Params::stages_of(Form) - gemv_early_stages>();
    ptx::wait(landed, 0);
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
      pair.store(Block::add_warps(params, shared, token, output));
    }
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
