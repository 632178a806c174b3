#include "gemm/grouped/kernel/any_reader.hpp"
#include "gemm/w4a16/gemv/block.hpp"
#include "kernels/describe.hpp"
#include "moe/gemv_params.hpp"
#include "moe/kernel/elements.hpp"

// The GEMVs for weights of 4 bits. To a token, its experts are one weight of the plain 4-bit GEMV: side by side along
// the outputs in the first product, and along K in the second. A slot without an expert has weights of zero.

namespace tileweft::detail::moe {
namespace {

using quant::WeightTile;
using w4a16::UnitRun;

/// A warp's place in its token's weight, for a `UnitLoader`. Every method is warp-wide.
template <bool IsUp>
struct TokenWeight {
  const PackedGemvParams& params;
  int own_expert;  ///< Lane j has that of slot j.
  int warp_tile;
  int end_step = 0;  ///< Of the run.
  bool exists = false;

  TILEWEFT_DEVICE UnitRun run_at(int step) {
    const int slot = params.slot_extent.divide(IsUp ? warp_tile : step);
    const int own_tile = IsUp ? warp_tile - slot * params.slot_extent.value() : warp_tile;
    const int own_step = IsUp ? step : step - slot * params.slot_extent.value();
    const int steps = IsUp ? params.gemv.steps.value() : params.slot_extent.value();
    const int expert = ptx::broadcast(own_expert, slot % warp_size);
    const int line = own_tile / WeightTile::warp_tiles;
    exists = expert >= 0 && line < params.expert_lines;
    end_step = step + steps - own_step;
    const std::int64_t tile = (exists ? std::int64_t{expert} * params.expert_lines + line : 0) * steps + own_step;
    return {params.gemv.weight + tile * params.gemv.weight_tile_bytes, own_tile % WeightTile::warp_tiles,
            steps - own_step};
  }

  TILEWEFT_DEVICE UnitRun next_run() {
    if (IsUp || end_step == params.gemv.steps.value()) {
      ++warp_tile;
      end_step = 0;
    }
    return run_at(end_step);
  }

  [[nodiscard]] TILEWEFT_DEVICE bool has_units() const { return exists; }
};

/// A block works for one token, and a thread finishes two adjacent outputs.
template <DType Type, bool IsUp, class Block = w4a16::GemvBlock<Packed<Type, 2>::half, PackedGemvParams::form(IsUp)>>
struct PackedGemv : Block {
  using Params = PackedGemvParams;
  using Shared = GemvShared;

  /// The first product waits for the routes. The second fills its stages while the first ends.
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    claim_registers<Block::register_limit>();
    const w4a16::GemvParams& gemv = params.gemv;
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    const int token = params.token_blocks.divide(ptx::block_index());
    const int first_tile = (ptx::block_index() - token * params.token_blocks.value()) * gemv.block_warp_tiles;
    const int tiles = std::min(gemv.block_warp_tiles, gemv.warp_tiles - first_tile);
    const auto units = w4a16::Units::of(gemv, warp, tiles);
    GemvInput input = gemv.x;
    input.data += token * input.row_bytes;
    input.tokens = 1;
    const GemvPrologue<half, w4a16::GemvParams::warps, false> prologue(input, shared);

    IsUp ? ptx::wait_for_earlier_kernel() : ptx::expect_only_constants();
    const int lane = ptx::lane_index();
    const int own_expert = lane < params.slots.top_k() ? params.slots.expert_of(token, lane) : elsewhere;
    if constexpr (IsUp) prologue.load_tokens();
    w4a16::UnitLoader<TokenWeight<IsUp>> loader(gemv, {params, own_expert, first_tile + units.warp_tile}, units.step,
                                                units.count, warp % WeightTile::warp_tiles);
    Mbarrier* landed = nullptr;
    if constexpr (!IsUp) landed = &Block::new_barrier(gemv, shared, warp, stages);
    TILEWEFT_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) {
      std::byte* const to = Block::stage_of(gemv, shared, warp, stage);
      IsUp ? loader.load_next(to) : loader.load_next_in_bulk(to, *landed);
    }
    const int own = 2 * ptx::thread_index();
    const bool finishes = own < tiles * WeightTile::warp_tile_outputs;
    const int output = first_tile * WeightTile::warp_tile_outputs + own;
    const Summing summing(params, token, output, finishes && !IsUp, IsUp || ptx::all_lanes(own_expert != invalid));
    if constexpr (IsUp) {
      ptx::wait_for_groups<stages>();
    } else {
      ptx::wait_for_earlier_kernel();
      prologue.load_tokens();
      ptx::wait_for_copies();
      ptx::wait(*landed, 0);
    }
    if (loader.is_nearly_done() && warp == 0) ptx::let_next_kernel_start();
    ptx::sync_warp();
    prologue.finish();

    grouped::with_reader<half>(gemv.weight_tile, warp % WeightTile::warp_tiles, [&](auto reader) {
      Block::multiply(gemv, shared, loader, reader, units, warp, prologue.lane_start());
    });
    ptx::wait_for_copies();
    const Gating gating(params, token, output, finishes && IsUp);
    ptx::sync_block();
    if (!finishes) return;
    const Pair sums = Block::add_warps(gemv, shared, 0, own);
    IsUp ? gating.store(sums) : summing.store(sums);
  }

 private:
  static constexpr Half half = Packed<Type, 2>::half;
  static constexpr int stages = w4a16::GemvParams::stages_of(Params::form(IsUp));
  using Pair = std::array<float, 2>;

  TILEWEFT_DEVICE static Pair bias_of(const Params& params, int expert, int output) {
    if (params.bias.data == nullptr) return {};
    return {Packed<Type, 1>::load(params.bias.at(0, expert, output))[0],
            Packed<Type, 1>::load(params.bias.at(0, expert, output + 1))[0]};
  }

  /// The epilogues load their operands when they are made. This one stores a gated value times its slot's weight, and
  /// zeros up to the next slot.
  class Gating {
   public:
    TILEWEFT_DEVICE Gating(const Params& params, int token, int output, bool is_wanted)
        : params_(params), token_(token), output_(output) {
      const int slot = params.slot_extent.divide(output / WeightTile::warp_tile_outputs);
      const int own = output - slot * params.slot_extent.value() * WeightTile::warp_tile_outputs;
      const int expert = is_wanted && own < params.outputs ? params.slots.expert_of(token, slot) : elsewhere;
      exists_ = expert >= 0;
      if (!exists_) return;
      weight_ = element_at(params.slots.weights, token, slot);
      bias_ = bias_of(params, expert, own);
    }

    TILEWEFT_DEVICE void store(const Pair& sums) const {
      std::array gate{sums[0] + bias_[0]};
      params_.gate.apply(gate, {sums[1] + bias_[1]});
      gate[0] = exists_ ? gate[0] * weight_ : 0;
      Packed<Type, 1>::store(params_.gemv.result.output.matrix.at(0, token_, output_ / 2), gate.data());
    }

   private:
    const Params& params_;
    int token_;
    int output_;
    bool exists_ = false;
    float weight_ = 0;
    Pair bias_{};
  };

  /// This one adds the slots' biases and the addend.
  class Summing {
   public:
    TILEWEFT_DEVICE Summing(const Params& params, int token, int output, bool is_wanted, bool is_valid)
        : output_(params.gemv.result.output), token_(token), column_(output) {
      if (!is_wanted || output >= params.outputs) return;
      if (!is_valid) terms_ = {not_a_number, not_a_number};
      TILEWEFT_NO_UNROLL
      for (int slot = 0; slot < params.slots.top_k() && params.bias.data != nullptr; ++slot) {
        const int expert = params.slots.expert_of(token, slot);
        if (expert < 0) continue;
        const float weight = element_at(params.slots.weights, token, slot);
        const Pair bias = bias_of(params, expert, output);
        terms_ = {terms_[0] + weight * bias[0], terms_[1] + weight * bias[1]};
      }
      add_addends(terms_, output_, 0, token, output);
    }

    TILEWEFT_DEVICE void store(const Pair& sums) const {
      const Matrix& y = output_.matrix;
      if (column_ < y.columns)
        store_in_row(Pair{sums[0] + terms_[0], sums[1] + terms_[1]}, 2, y, y.at(0, token_, column_), output_.aligned);
    }

   private:
    const Output& output_;
    int token_;
    int column_;
    Pair terms_{};
  };
};

template <DType Type, bool IsUp>
Kernel describe_gemv() {
  return describe<PackedGemv<Type, IsUp>>(PackedGemvParams::kernel(Type, IsUp), {Tier::sm90});
}

const KernelTable table{describe_gemv<DType::f16, true>(), describe_gemv<DType::bf16, true>(),
                        describe_gemv<DType::f16, false>(), describe_gemv<DType::bf16, false>()};

}  // namespace
}  // namespace tileweft::detail::moe
