#pragma once

#include <utility>

#include "gemm/w4a16/kernel/consumer.hpp"
#include "gemm/w4a16/kernel/mainloop_sm90.hpp"
#include "kernels/describe.hpp"
#include "kernels/epilogue/cluster_sum.hpp"
#include "kernels/loader/prefetch.hpp"
#include "kernels/mainloop/stagger.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/tma.hpp"

namespace tileweft::detail::w4a16 {

/// The 4-bit GEMM on Hopper. Only the first operand of `wgmma` can come from registers, so the kernel computes y^T = W
/// * x^T: the outputs are the instruction's M of 64, and the tokens its N, which can be narrow.
///
///     8 or 12 warps  consumers: a warp tile of each step -> registers -> tensor cores -> epilogue
///     the next warp  loads weight tiles
///     the next warp  loads x, once the previous kernel has ended
///     the last two   initialise the barriers
template <W4Form Form, Half Type>
struct W4Kernel {
  using Params = W4Params;

  static constexpr int consumers = Form.warps();
  static constexpr int threads = (consumers + warps_per_warpgroup) * warp_size;
  static constexpr int blocks_per_sm = Form.blocks_per_sm();
  static constexpr int x_bytes = Form.x_bytes();

  /// Threads start with equal shares of the registers, and the loaders give the consumers what they do not need.
  static constexpr int share = 65536 / (blocks_per_sm * threads) / 8 * 8;
  static constexpr int loader_registers = share > 128 ? 40 : 32;
  static constexpr int consumer_registers =
      share + (share - loader_registers) * warps_per_warpgroup / consumers / 8 * 8;

  using Shared = W4Ring<Form>;
  using Position = BlockPosition<Form>;
  using Cursor = Shared::Cursor;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    const int warp = ptx::broadcast(ptx::thread_index() / warp_size, 0);
    set_up(params, shared, warp);
    // Splits need each other's barriers only at the end, so the loaders do not wait for the cluster.
    if (Position::is_split(params.work)) ptx::arrive_in_cluster();

    if (warp < consumers) {
      ptx::grow_registers<consumer_registers>();
      if (Position::is_split(params.work)) ptx::wait_for_cluster();
      Cursor cursor;
      consume_pieces<Form, Type>(
          params, warp,
          [&]<int Runs, bool Zeros>(auto& accumulator, const Piece& piece) {
            multiply<Runs, Zeros>(accumulator, params, shared, cursor, piece, warp);
          },
          [&](auto& accumulator) {
            return !Position::is_split(params.work) || add_splits(accumulator, params.work, shared, warp);
          });
    } else {
      ptx::shrink_registers<loader_registers>();
      if (warp == consumers && ptx::elect_one()) load_weight_tiles(params, shared);
      if (warp == consumers + 1 && ptx::elect_one()) load_x(params, shared);
      ptx::sync_warp();
      if (Position::is_split(params.work)) ptx::wait_for_cluster();
    }
  }

 private:
  /// On return, this warp may use the barriers. The loaders do not wait for the consumers, which first prefetch.
  TILEWEFT_DEVICE static void set_up(const Params& params, Shared& shared, int warp) {
    constexpr int initializer = consumers + 2;
    const bool is_paired = Position::is_paired(params.work);
    if (warp < Params::weight_lines / warp_size) {
      prefetch_streams<Params::weight_lines, Params::weight_lines>(params.weight_prefetch, ptx::thread_index());
      prefetch_streams<Params::weight_lines, Params::x_lines>(params.x_prefetch, ptx::thread_index());
    }
    if (warp == consumers + 1 && params.work.steps > 0 && ptx::elect_one()) ptx::prefetch_map(params.x);
    if (warp == initializer && ptx::elect_one()) {
      shared.pipeline.init(2, is_paired ? 2 * consumers : consumers);
      ptx::fence_barrier_init();
    }
    if (warp == initializer + 1 && ptx::elect_one()) {
      ptx::init(shared.rings_free, consumers * params.work.splits.value());
      for (Mbarrier& received : shared.received) ptx::init(received, 1);
      ptx::fence_barrier_init();
    }
    ptx::sync_warp();
    if (is_paired) return ptx::sync_cluster();
    if (warp >= consumers && warp <= initializer) ptx::sync_named(1, 3 * warp_size);
    if (warp < consumers || warp == initializer) ptx::sync_named(2, (consumers + 1) * warp_size);
  }

  TILEWEFT_DEVICE static void load_weight_tiles(const Params& params, Shared& shared) {
    const WeightTileParams& weight = params.weight;
    Cursor cursor;
    for (const Piece piece : Position::pieces(params.work)) {
      const PieceStart<Form> start(params, piece);
      const std::byte* from = start.weight_tile;
      // A line past the edge is not loaded, and feeds only results that are never stored.
      const bool has_second = Form.loaded_lines() == 2 && start.line + 1 < weight.lines;
      const int bytes = weight.weight_tile_bytes;
      weight.read_early ? ptx::expect_only_constants() : ptx::wait_for_earlier_kernel();
      shared.fill(params, cursor, piece, [&](int stage, Mbarrier& full) {
        std::byte* const to = shared.weight_tile(params, stage);
        ptx::fence_shared_for_tma();  // The consumers read the previous weight tile with ordinary loads.
        ptx::arrive_expecting(full, has_second ? 2 * bytes : bytes);
        ptx::bulk_copy(to, from, bytes, full, weight.read_once);
        if (has_second) ptx::bulk_copy(to + bytes, from + std::int64_t{params.work.steps} * bytes, bytes, full, false);
        from += bytes;
      });
    }
  }

  TILEWEFT_DEVICE static void load_x(const Params& params, Shared& shared) {
    const bool is_paired = Position::is_paired(params.work);
    const int side = Position::side(params.work);
    Cursor cursor;
    for (const Piece piece : Position::pieces(params.work)) {
      Coordinates at = PieceStart<Form>(params, piece).x;
      ptx::wait_for_earlier_kernel();
      ptx::let_next_kernel_start();  // Only after the wait: early_read.hpp depends on this order.
      shared.fill(params, cursor, piece, [&](int stage, Mbarrier& full) {
        ptx::arrive_expecting(full, x_bytes);
        TILEWEFT_UNROLL
        for (int i = 0; i < 2; ++i, at.inner += quant::WeightTile::depth / 2) {
          if (!is_paired) ptx::tma_load(shared.x(stage) + i, params.x, at, full);
          if (is_paired && i == side) ptx::tma_load_multicast(shared.x(stage) + i, params.x, at, full, 0b11);
        }
      });
    }
    // A block must not exit while the other block of its pair may still arrive on its barriers.
    TILEWEFT_NO_UNROLL
    for (int i = 0; is_paired && i < params.stages; ++i, cursor.advance(params.stages))
      shared.pipeline.wait_until_empty(cursor);
  }

  /// The rings serve as the inboxes, since no piece follows. Returns whether this warp got the sum.
  TILEWEFT_DEVICE static bool add_splits(WarpAccumulator<Form.tokens>& accumulator, const Work& work, Shared& shared,
                                         int warp) {
    static_assert(std::max(accumulators_received(Form.outputs, 7), accumulators_received(Form.outputs, 8)) * warp_size *
                      sizeof accumulator <=
                  sizeof shared.ring);
    const ClusterSum<consumers> sum(work.splits, Position::split(work), 1, warp,
                                    reinterpret_cast<Vector*>(shared.ring.data()), shared.received[warp]);
    if (ptx::lane_index() < work.splits.value()) ptx::arrive_in_block(shared.rings_free, ptx::lane_index());
    ptx::sync_warp();
    ptx::wait(shared.rings_free, 0);
    ptx::sync_warp();
    sum.owns() ? sum.receive(accumulator) : sum.send(accumulator);
    return sum.owns();
  }

  TILEWEFT_DEVICE static void release(const Params& params, Mbarrier& empty) {
    if (Position::is_paired(params.work)) {
      if (ptx::lane_index() < 2) ptx::arrive_in_block(empty, ptx::lane_index());
    } else if (ptx::elect_one()) {
      ptx::arrive(empty);
    }
    ptx::sync_warp();
  }

  template <int Runs, bool Zeros>
  TILEWEFT_DEVICE static void multiply(WarpAccumulator<Form.tokens>& accumulator, const Params& params, Shared& shared,
                                       Cursor& cursor, const Piece& piece, int warp) {
    constexpr int warp_tiles = quant::WeightTile::warp_tiles;
    const int steps = piece.end - piece.begin;
    // Splits wait for all warps anyway, before they reuse the ring.
    const Stagger<consumers / warps_per_warpgroup, Form.lag()> stagger(
        steps > params.stages && !Position::is_split(params.work), warp);
    // This warp's warp tile, among those of the loaded lines.
    const unsigned own = warp + Position::first_warp_tile(Position::cluster_tile(params.work, piece.tile)) % warp_tiles;
    const int line_offset = Form.loaded_lines() == 2 && own >= warp_tiles ? params.weight.weight_tile_bytes : 0;
    WeightReader<Type, Runs, Zeros> reader(params.weight.weight_tile,
                                           Form.loaded_lines() == 2 ? own % warp_tiles : warp);
    multiply_steps<Type>(
        accumulator, reader, shared, params.stages, cursor, steps, stagger,
        [&](int stage) { reader.read(shared.weight_tile(params, stage) + line_offset); },
        [&](int stage) { release(params, shared.pipeline.empty[stage]); });
  }
};

template <W4Form Form, Half Type>
Kernel w4_kernel(bool alone) {
  Kernel kernel = describe<W4Kernel<Form, Type>>(Form.kernel(Type, alone), {Tier::sm90});
  if (alone && std::exchange(kernel.blocks_per_sm, 1) > 1) kernel.shared_bytes += 2048;
  return kernel;
}

template <Half Type, std::size_t... I>
KernelTable w4_table(std::index_sequence<I...> /*indices*/) {
  return {w4_kernel<w4_forms[I], Type>(false)..., w4_kernel<w4_forms[I], Type>(true)...};
}

}  // namespace tileweft::detail::w4a16
