#pragma once

#include "gemm/common/gemv_parts.hpp"
#include "gemm/w4a16/gemv/unit.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

// The work of a block of a 4-bit GEMV. Its warps take equal ranges of its units. Each warp loads its own units,
// multiplies them with `mma.sync`, and leaves a sum for each warp tile that it has worked on. The block then adds those
// sums in order of K.

namespace tileweft::detail::w4a16 {

/// A warp's range of units.
struct Units {
  int warp_tile;  ///< Within the block.
  int step;
  int count;

  TILEWEFT_DEVICE static Units of(const GemvParams& params, int warp, int warp_tiles) {
    const int first = warp * params.warp_units.value();
    const int warp_tile = params.steps.divide(first);
    return {warp_tile, first - warp_tile * params.steps.value(),
            std::min(params.warp_units.value(), warp_tiles * params.steps.value() - first)};
  }
};

template <Half Type, GemvForm Form>
struct GemvBlock {
  using Params = GemvParams;
  using Shared = GemvShared;

  static constexpr int threads = Params::warps * warp_size;
  static constexpr int blocks_per_sm = 1;
  static constexpr bool is_alone = Form == GemvForm::alone;
  static constexpr bool has_norm = Form == GemvForm::with_norm;
  static constexpr int register_limit = is_alone ? 0 : SmHalf::of(has_norm).register_limit(threads);

  /// Warp-wide: the barrier on which so many of the warp's units land, if TMA loads them.
  TILEWEFT_DEVICE static Mbarrier& new_barrier(const Params& params, Shared& shared, int warp, int units) {
    Mbarrier& landed = reinterpret_cast<Mbarrier*>(&shared.bytes[params.barriers_at])[warp];
    if (ptx::lane_index() == 0) {
      ptx::init(landed, units);
      ptx::fence_barrier_init();
    }
    ptx::sync_warp();
    return landed;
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

  /// Warp-wide, once the stages have been filled.
  template <int Runs, bool Zeros, class Decoder>
  TILEWEFT_DEVICE static void multiply(const Params& params, Shared& shared, auto& loader,
                                       WeightReader<Type, Runs, Zeros, Decoder> reader, Units units, int warp,
                                       const std::byte* own_x) {
    constexpr bool is_exact = !is_alone && Runs == 1;
    constexpr float unit = is_exact ? Dequantizer<Type, true>::difference_unit : weight_unit(Type);
    constexpr int step_bytes = 2 * WeightTile::depth;
    const int lane = ptx::lane_index();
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

}  // namespace tileweft::detail::w4a16
