#pragma once

#include "distributed/gemm/fused_communication.hpp"
#include "distributed/gemm/gather/comm_warp.hpp"
#include "kernels/epilogue/store.hpp"
#include "kernels/loader/tma.hpp"
#include "kernels/mainloop/mma_sync.hpp"
#include "kernels/mainloop/portable_gemm_kernel.hpp"
#include "kernels/mainloop/table.hpp"
#include "kernels/mainloop/wgmma.hpp"

// The GEMM kernel of an all-gather, and its parts. Communication warps bring in the other ranks' shards, while the
// loader waits before each tile for the rows that the tile reads. See `GatherProtocol`.

namespace tileweft::detail::distributed {

struct GatherState {
  bool spoiled;  ///< The loader has given up on a peer, so the epilogue writes NaN.
};

/// A `Loader` that is gated by the signals of the chunks that it reads.
template <class Shape, class Loader>
class GatedLoader : public Loader {
 public:
  /// A fused kernel does not start early, so it has nothing to prefetch behind.
  TILEWEFT_DEVICE static void prefetch(const GatherParams& /*params*/, int /*thread*/) {}

  TILEWEFT_DEVICE GatedLoader(const GatherParams& params, auto& shared)
      : Loader(params, shared),
        params_(params),
        protocol_(params.protocol),
        shared_(shared.comm),
        transfer_(protocol_.transfer),
        stopwatch_(protocol_.transfer.trace) {}

  TILEWEFT_DEVICE void wait_until_ready(const Tile& tile) {
    const int begin = params_.gathers_a ? tile.row : tile.column;
    const int end =
        std::min(begin + (params_.gathers_a ? Hopper::rows : tile.columns), static_cast<int>(protocol_.whole.rows));
    stopwatch_.restart();
    if (protocol_.row_blocks > 0 && begin < end &&
        !await_rows(protocol_.whole.batches > 1 ? tile.batch : 0, begin, end))
      shared_.spoiled = true;
    stopwatch_.lap(comm::Activity::wait, tile.row, tile.column);
    ptx::sync_warp();
    if constexpr (Shape::gpu.has_tma) ptx::fence_global_for_tma();
  }

 private:
  /// If K is split, even the first tiles must wait. Clusters that started one by one would never again share operands
  /// in L2, which costs a quarter of their speed. So they all wait for the rows of the whole swizzle group.
  [[nodiscard]] TILEWEFT_DEVICE bool await_swizzle_group(int batch, int row) {
    const int height = params_.mainloop.schedule.order.swizzle_width.value() * wide_cluster_side;
    const int begin = row / height * height;
    if (batch == last_batch_ && begin == last_swizzle_group_) return true;
    last_batch_ = batch;
    last_swizzle_group_ = begin;
    const int last = begin + std::min(int{height}, static_cast<int>(protocol_.whole.rows) - begin) - 1;
    return await_run({batch, 1, begin / protocol_.chunk_rows},
                     {batch, protocol_.ranks - 1, last / protocol_.chunk_rows});
  }

  [[nodiscard]] TILEWEFT_DEVICE bool await_rows(int batch, int begin, int end) {
    if (protocol_.splits_k) return await_swizzle_group(batch, begin);
    const int rank = protocol_.rank;
    const int ranks = protocol_.ranks;
    const comm::Split<int>& split = protocol_.split;
    bool arrived = true;
    TILEWEFT_NO_UNROLL
    for (int owner = split.owner(begin); owner < ranks && split.begin(owner) < end; ++owner) {
      if (owner == rank) continue;
      const auto holding = [&](int row) {
        return GatherProtocol::Chunk{batch, (owner + ranks - rank) % ranks,
                                     (row - split.begin(owner)) / protocol_.chunk_rows};
      };
      arrived = arrived &&
                await_run(holding(std::max(begin, split.begin(owner))), holding(std::min(end, split.end(owner)) - 1));
    }
    return arrived;
  }

  /// Waits until the chunks from `first` to `last`, inclusive, have finished their last phase.
  [[nodiscard]] TILEWEFT_DEVICE bool await_run(GatherProtocol::Chunk first, GatherProtocol::Chunk last) const {
    const WorldHandle& world = protocol_.transfer.call.world;
    const Phase phase = protocol_.transfer.chunks[1] > 0 ? Phase::receive : Phase::send;
    return Transfer::await_all(protocol_.number(phase, first), protocol_.number(phase, last) + 1, [&](int number) {
      const int distance = phase == Phase::send ? protocol_.chunk(phase, number).distance : 0;
      return transfer_.await_chunk((world.rank + distance) % world.size, phase, number);
    });
  }

  const GatherParams& params_;
  const GatherProtocol& protocol_;
  GatherState& shared_;
  Transfer transfer_;
  Stopwatch stopwatch_;
  int last_batch_ = -1;
  int last_swizzle_group_ = 0;
};

/// A `StoreEpilogue` that traces its tiles, and writes NaN once a peer has failed.
template <class Shape>
class GatherEpilogue : public StoreEpilogue<Shape, GatherParams> {
 public:
  TILEWEFT_DEVICE GatherEpilogue(const GatherParams& params, auto& shared, int warp)
      : StoreEpilogue<Shape, GatherParams>(params, shared, warp),
        shared_(shared.comm),
        stopwatch_(params.protocol.transfer.trace) {}

  template <int Columns>
  TILEWEFT_DEVICE void write(Accumulator<Columns>& accumulator, const Tile& tile, int row) {
    if (row == tile.row) stopwatch_.lap(comm::Activity::compute, row, tile.column);
    const float alpha = shared_.spoiled ? not_a_number : this->store().alpha;
    const int columns = this->compute(accumulator, alpha, tile, row, NoActivation{});
    if (columns != 0) this->store_columns(accumulator, tile, row, columns);
    if (row == tile.row) stopwatch_.lap(comm::Activity::store, row, tile.column);
  }

  /// The call ends with a signal, so the TMA stores must be complete by then.
  TILEWEFT_DEVICE static void finish() {
    if constexpr (Shape::gpu.has_tma) ptx::tma_wait_until_stored();
  }

 private:
  const GatherState& shared_;
  Stopwatch stopwatch_;
};

struct GatherCommunication : FusedCommunication {
  static constexpr int registers = 88;
  using Shared = GatherState;

  TILEWEFT_DEVICE static void open(const GatherParams& /*params*/, Shared& shared) { shared.spoiled = false; }

  TILEWEFT_DEVICE static void run(const GatherParams& params, Shared& /*shared*/, int warp) {
    const int number = warp * ptx::block_count() + ptx::block_index();
    if (number == 0) comm::Signals(params.protocol.transfer.call).announce();
    // The first block may be the only one that has started. That is enough: its first warp goes through every phase.
    move_chunks<GatherCommWarp>(params.protocol, params.protocol.transfer.phase_of_spare(number));
  }

  TILEWEFT_DEVICE static void assist(const GatherParams& /*params*/, Shared& /*shared*/) {}
};

template <class Shape>
using GatherGemm = GemmKernel<GatedLoader<Shape, TmaLoader<Shape>>, Wgmma<Shape>, HalvingScheduler<Shape>,
                              GatherEpilogue<Shape>, GatherCommunication>;

template <class Shape>
using PortableGatherGemm =
    PortableGemmKernel<GatedLoader<Shape, AsyncCopyLoader<Shape>>, MmaSync<Shape, Shape::columns>,
                       StaticScheduler<Shape>, GatherEpilogue<Shape>, GatherCommunication>;

}  // namespace tileweft::detail::distributed
