#pragma once

#include <bit>
#include <cmath>
#include <utility>

#include "kernels/loader/box_copy.hpp"
#include "kernels/mainloop/config.hpp"
#include "kernels/tile/fragments.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail {

/// In the portable kernel, all consumer threads load a stage together.
using StageCopier = BoxCopier<Hopper::consumer_warps * warp_size>;

/// Starts loading the step at `k` of an operand's tile.
template <int ElementBytes, int Rows, Major Order>
TILEWEFT_DEVICE void load_operand(OperandTile<Rows, Order>& tile, const StageCopier& copier, const OperandParams& from,
                                  int batch, int row, int k, bool is_wanted) {
  batch *= from.batch_step;
  if constexpr (Order == Major::k) {
    copier.load<Rows, ElementBytes>(tile.storage, 0, from.map, {k, row, batch}, is_wanted);
  } else {
    TILEWEFT_UNROLL
    for (int group = 0; group < Rows; group += Hopper::depth)
      copier.load<Hopper::depth, ElementBytes>(tile.storage, group, from.map, {row + group, k, batch}, is_wanted);
  }
}

/// The GEMM kernel for the portable tier, a multistage `cp.async` and `mma.sync` pipeline. It shares Hopper's tiles,
/// schedules and configurations. But no warp can lend another its registers, so the eight consumer warps load as well
/// as multiply, and synchronise once in every K step. A step has four *slices* of 32 bytes of K:
///
///     tensor cores   | slice 0 | slice 1 | slice 2 | slice 3 | slice 0 ...
///     registers      | read 1  | read 2  | read 3  | read the next stage's 0
///     copies                                       ^ sync, then refill the stage that has just been read
///
/// A configuration that `has_comm_warps` has four more warps, which come first in the block as they do on Hopper.
template <class Config, int Columns, DType Type, Major AMajor, Major BMajor>
struct PortableGemmKernel {
  using Params = Config::Params;
  using CommWarp = Config::CommWarp;

  static constexpr int spare_warps = Config::has_comm_warps ? warps_per_warpgroup : 0;
  static constexpr int consumer_threads = Hopper::consumer_warps * warp_size;
  static constexpr int threads = spare_warps * warp_size + consumer_threads;
  static constexpr int blocks_per_sm = 1;

  /// The squarer a warp's part of the tile, the less shared memory it reads. But the communication warps expect one
  /// full-width accumulator from each warp.
  static constexpr int warp_columns = Config::has_comm_warps ? Columns : std::min(Columns, 64);
  static constexpr int warps_across = Columns / warp_columns;
  static constexpr int accumulator_count = warps_across;

  struct Stage {
    OperandTile<Hopper::rows, AMajor> a;
    OperandTile<Columns, BMajor> b;
  };

  /// One KiB is left for `Config::Shared`.
  static constexpr int stages = (capabilities_of(Tier::sm80).shared_bytes - 1024) / sizeof(Stage);

  struct Shared {
    union {
      std::array<Stage, stages> ring;
      Strips strips;
    };
    Config::Shared config;
  };

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    if constexpr (Config::has_comm_warps) {
      if (warp == 1 && ptx::elect_one()) CommWarp::open(params, shared.config);
      ptx::sync_block();
    }
    if (warp >= spare_warps) {
      consume(params, shared, warp - spare_warps);
    } else if (warp > 0) {
      CommWarp::run(params, shared.config, warp - 1);
    }
    CommWarp::assist(params, shared.config);
    CommWarp::close(params);
  }

 private:
  static constexpr int slices = 4;
  using TypedAccumulator =
      std::conditional_t<Type == DType::i8, IntegerAccumulator<warp_columns>, Accumulator<warp_columns>>;

  /// Where a warp's part lies in a tile.
  struct Corner {
    unsigned row;
    unsigned column;

    /// Recomputed at each use, to leave the registers to the accumulators.
    TILEWEFT_DEVICE static Corner of_this_warp() {
      const unsigned place =
          (ptx::opaque(ptx::thread_index()) / warp_size - spare_warps) & (Hopper::consumer_warps - 1);
      return {place / warps_across * accumulator_count * Hopper::warp_rows, place % warps_across * warp_columns};
    }
  };

  /// A warp's operands for 32 bytes of K.
  struct Slice {
    std::array<Fragment, accumulator_count> a;
    std::array<Fragment, warp_columns / 16> b;
  };

  TILEWEFT_DEVICE static void sync() { ptx::sync_named(1, consumer_threads); }

  TILEWEFT_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    typename Config::Epilogue epilogue(params, shared, warp);
    for (Tile tile : tiles_of<Tier::sm80, Config::idle_clusters>(params.mainloop)) {
      const StageCopier copier(ptx::opaque(ptx::thread_index() - spare_warps * warp_size));
      typename Config::Loader loader(params, shared.config);
      sync();  // The strips share memory with the ring, so every warp must have left its epilogue.
      if constexpr (Config::has_comm_warps) {
        if (warp == 0) loader.wait_until_ready(tile);
        sync();
      }
      std::array<TypedAccumulator, accumulator_count> accumulators{};
      if constexpr (Config::has_own_loader) {
        multiply(accumulators, shared, tile, loader.template step_loader<Columns>(tile, copier));
      } else {
        multiply(accumulators, shared, tile, [&](Stage& stage, int step, bool is_wanted) {
          const int k = step * (line_bytes / size_of(Type));
          load_operand<size_of(Type)>(stage.a, copier, params.mainloop.a, tile.batch, tile.row, k, is_wanted);
          load_operand<size_of(Type)>(stage.b, copier, params.mainloop.b, tile.batch, tile.column, k, is_wanted);
        });
      }
      const Corner corner = Corner::of_this_warp();
      tile.column += corner.column;
      TILEWEFT_UNROLL
      for (int i = 0; i < accumulator_count; ++i) {
        const int row = tile.row + corner.row + i * Hopper::warp_rows;
        if constexpr (Type == DType::i8) {
          Accumulator<warp_columns> accumulator = accumulators[i].as_accumulator(params.mainloop.keeps_integers);
          epilogue.write(accumulator, tile, row);
        } else {
          epilogue.write(accumulators[i], tile, row);
        }
      }
    }
    epilogue.finish();
  }

  /// The mainloop. `load(stage, step, is_wanted)` starts this thread's copies. Past the last step they only zero-fill,
  /// so that the loop has no branch and the compiler can interleave the copies with the `mma` instructions. The ring is
  /// free on return.
  template <class Load>
  TILEWEFT_DEVICE static void multiply(std::array<TypedAccumulator, accumulator_count>& accumulators, Shared& shared,
                                       const Tile& tile, const Load& load) {
    const auto fill = [&](int stage, int step) {
      load(shared.ring[stage], step, step < tile.k_end);
      ptx::commit_copies();
    };
    TILEWEFT_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) fill(stage, tile.k_begin + stage);
    ptx::wait_for_groups<stages - 1>();
    sync();

    const Corner corner = Corner::of_this_warp();
    int stage = 0;
    Slice held = read(shared.ring[stage], corner, 0);
    TILEWEFT_NO_UNROLL
    for (int step = tile.k_begin; step < tile.k_end; ++step) {
      TILEWEFT_UNROLL
      for (int slice = 1; slice < slices; ++slice) add_and_read(accumulators, held, shared.ring[stage], corner, slice);
      ptx::wait_for_groups<stages - 2>();
      sync();
      const int spent = std::exchange(stage, stage + 1 < stages ? stage + 1 : 0);
      add_and_read(accumulators, held, shared.ring[stage], corner, 0);
      fill(spent, step + stages);
    }
    ptx::wait_for_groups<0>();
    sync();
  }

  TILEWEFT_DEVICE static std::array<Fragment, accumulator_count> read_a(const Stage& stage, Corner corner, int slice) {
    std::array<Fragment, accumulator_count> a{};
    TILEWEFT_UNROLL
    for (int i = 0; i < accumulator_count; ++i)
      a[i] = load_fragment<Factor::first, AMajor>(stage.a.storage, corner.row, 16 * i, slice);
    return a;
  }

  TILEWEFT_DEVICE static Fragment read_b(const Stage& stage, Corner corner, int column, int slice) {
    return load_fragment<Factor::second, BMajor>(stage.b.storage, corner.column, column, slice);
  }

  TILEWEFT_DEVICE static Slice read(const Stage& stage, Corner corner, int slice) {
    Slice operands{read_a(stage, corner, slice), {}};
    TILEWEFT_UNROLL
    for (int column = 0; column < warp_columns; column += 16)
      operands.b[column / 16] = read_b(stage, corner, column, slice);
    return operands;
  }

  /// Multiplies the fragments in `held`, and replaces each with that of `slice` as soon as it has been used.
  TILEWEFT_DEVICE static void add_and_read(std::array<TypedAccumulator, accumulator_count>& accumulators, Slice& held,
                                           const Stage& stage, Corner corner, int slice) {
    const std::array<Fragment, accumulator_count> a = std::exchange(held.a, read_a(stage, corner, slice));
    TILEWEFT_UNROLL
    for (int column = 0; column < warp_columns; column += 16) {
      Fragment& b = held.b[column / 16];
      TILEWEFT_UNROLL
      for (int i = 0; i < accumulator_count; ++i) {
        mma(&accumulators[i].values[column / 2], a[i], b[0], b[1]);
        mma(&accumulators[i].values[column / 2 + 4], a[i], b[2], b[3]);
      }
      b = read_b(stage, corner, column, slice);
    }
  }

  template <class Value>
  TILEWEFT_DEVICE static void mma(Value* values, const Fragment& a, std::uint32_t top, std::uint32_t bottom) {
    if constexpr (Type == DType::i8) {
      ptx::mma_i8(values, a, top, bottom);
    } else if constexpr (Type == DType::f32) {
      // Round to nearest even, as TMA does on Hopper, since the tensor cores only drop the low 13 bits. NaN stays NaN.
      const auto round = [](std::uint32_t bits) {
        return std::isnan(std::bit_cast<float>(bits)) ? 0x7FFF'FFFFU : bits + 0xFFFU + (bits >> 13U & 1U);
      };
      ptx::mma_tf32(values, {round(a[0]), round(a[1]), round(a[2]), round(a[3])}, round(top), round(bottom));
    } else {
      ptx::mma<Packed<Type, 1>::half>(values, a, top, bottom);
    }
  }
};

/// Instantiates a configuration's kernels, for each of `Forms` in two types.
template <class Config, const auto& Forms, DType First = DType::f16, DType Second = DType::bf16>
KernelTable portable_gemm_table() {
  return table_of_forms<PortableGemmKernel, Tier::sm80, Config, Forms, First, Second>();
}

}  // namespace tileweft::detail
