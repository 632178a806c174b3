#pragma once

#include "comm/collectives/kernel/sum_rectangle.hpp"
#include "distributed/common/transfer.hpp"
#include "distributed/common/warp_copy.hpp"
#include "distributed/gemm/scatter/params.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail::distributed {

/// A communication warp of a reduce-scatter, an all-reduce or an all-scatter. See `ScatterProtocol`.
struct ScatterCommWarp {
  using Task = ScatterProtocol::Task;

  const ScatterProtocol& protocol;
  const Transfer& transfer;
  Stopwatch& stopwatch;
  /// Whether every rank has begun this call, so that their heaps may be accessed.
  bool met;

  TILEWEFT_DEVICE void move_chunk(Phase phase, int chunk) const {
    const comm::Rectangle area = contents(chunk);
    const bool sums = phase == Phase::receive && protocol.task <= Task::sum_all;
    if (sums && protocol.task == Task::sum_shard && protocol.share_of(world().rank, chunk, area).rows == 0) return;
    bool is_valid = met && await(phase, chunk, area);
    stopwatch.lap(comm::Activity::wait, area.row, area.column);
    if (phase == Phase::send) {
      if (is_valid) send(chunk, area);
    } else {
      // Write once. If the world turns out to have failed meanwhile, go round again and write NaN.
      TILEWEFT_NO_UNROLL
      for (bool is_due = true; is_due; is_valid = is_valid && !is_due) {
        write_output(sums, chunk, is_valid);
        is_due = is_valid && !transfer.is_healthy();
      }
    }
    if (is_valid && (phase == Phase::send || (sums && protocol.task == Task::sum_part)))
      transfer.report_chunk(phase, chunk, true);
    const comm::Activity taking = sums ? comm::Activity::sum : comm::Activity::receive;
    const comm::Rectangle carried = contents(chunk);
    stopwatch.lap(phase == Phase::send ? comm::Activity::send : taking, carried.row, carried.column);
  }

  [[nodiscard]] TILEWEFT_DEVICE const WorldHandle& world() const { return protocol.transfer.call.world; }

  /// Recomputed at each use, to leave the registers to the loads.
  [[nodiscard]] TILEWEFT_DEVICE comm::Rectangle contents(int chunk) const {
    return protocol.contents(ptx::opaque(chunk));
  }

  /// Waits until a chunk's data is ready: on this rank for the send phase, and otherwise on every rank. That takes a
  /// rank's report of the chunk's previous phase, or if there is none, of the tile that holds the chunk.
  [[nodiscard]] TILEWEFT_DEVICE bool await(Phase phase, int chunk, const comm::Rectangle& area) const {
    const int own = world().rank;
    return Transfer::await_all(
        phase == Phase::send ? own : 0, phase == Phase::send ? own + 1 : world().size, [&](int rank) {
          if (phase == Phase::collect || (rank != own && protocol.transfer.chunks[0] > 0))
            return transfer.await_chunk(rank, phase == Phase::collect ? Phase::receive : Phase::send, chunk);
          if (protocol.clusters == 0) return true;
          const int cluster_tile = protocol.tile_order_of(rank).number(
              {area.batch, area.row / wide_cluster_side, area.column / protocol.tile_columns});
          const int block =
              cluster_tile % protocol.clusters * wide_tiling.down + area.row % wide_cluster_side / Hopper::rows;
          return transfer.await(rank, block, cluster_tile / protocol.clusters);
        });
  }

  /// Copies a chunk of this rank's term to every peer's heap if terms are pushed. Otherwise it copies the chunk to this
  /// rank's heap, leaving out the rows that no peer will pull.
  TILEWEFT_DEVICE void send(int chunk, const comm::Rectangle& area) const {
    const comm::Rectangle kept = protocol.share_of(world().rank, chunk, area);
    const bool keeps_rows = protocol.task <= Task::sum_part;
    const int copies = protocol.pushes ? world().size - 1 : 1 + static_cast<int>(keeps_rows);
    TILEWEFT_NO_UNROLL
    for (int copy = 0; copy < copies; ++copy) {
      comm::Rectangle part = area;
      if (keeps_rows) {
        part.row = copy == 0 ? area.row : kept.row + kept.rows;
        part.rows = (copy == 0 ? kept.row : area.row + area.rows) - part.row;
      }
      std::byte* const heap = protocol.pushes ? protocol.transfer.heap_of((world().rank + copy + 1) % world().size) +
                                                    world().rank * protocol.slot_bytes
                                              : protocol.slot.data;
      const std::int64_t offset = offset_of(part.batch, part.row, part.column);
      warp::copy({heap + offset, pitch_of(protocol.slot), protocol.own + offset, pitch_of(protocol.slot), part.rows,
                  std::int64_t{round_up(part.columns, 8)} * size_of(protocol.slot.dtype)});
    }
  }

  /// If `sums`, writes the sum of this rank's share of a chunk to the output. Otherwise it copies finished data there:
  /// the ranks' shares, or the atomic total. It writes NaN if `is_valid` is false.
  TILEWEFT_DEVICE void write_output(bool sums, int chunk, bool is_valid) const {
    const Output& output = protocol.output;
    if (!sums && protocol.task == Task::sum_part && protocol.sums_plainly && is_valid && protocol.slot.columns % 8 == 0)
      return collect_plainly(chunk);
    const int shares = sums || protocol.task == Task::copy_total ? 1 : world().size;
    TILEWEFT_NO_UNROLL
    for (int distance = !sums && protocol.task == Task::sum_part ? 1 : 0; distance < shares; ++distance) {
      const int rank = (world().rank + distance) % world().size;
      const comm::Rectangle share = protocol.share_of(rank, chunk, contents(chunk));
      if (share.rows <= 0 || share.columns <= 0) continue;
      const int shift = protocol.task == Task::join ? protocol.split.begin(rank) : 0;
      const bool is_aligned =
          output.aligned && shift * std::int64_t{size_of(output.matrix.dtype)} % sizeof(Vector) == 0;
      const bool is_final = !sums && protocol.task != Task::copy_total;
      if (is_final && is_aligned && output.matrix.dtype == protocol.slot.dtype) {
        warp::copy({output.matrix.at(share.batch, share.row, share.column + shift), pitch_of(output.matrix),
                    protocol.term_of(rank) + offset_of(share.batch, share.row, share.column), pitch_of(protocol.slot),
                    share.rows, std::int64_t{share.columns} * size_of(protocol.slot.dtype)},
                   is_valid);
      } else {
        const int terms = sums ? world().size : 1;
        add_up(share, sums ? 0 : rank, is_valid ? terms : 0, {shift, is_aligned, is_final});
      }
    }
  }

  /// The fast path of the collect phase. It copies all peers' shares as one run of rows, and each lane computes the
  /// addresses of one row. A separate copy for each share would take seven times the wide multiplications on 8 ranks.
  TILEWEFT_DEVICE void collect_plainly(int chunk) const {
    const int lane = ptx::lane_index();
    const int ranks = world().size;
    const comm::Rectangle area = contents(chunk);
    const comm::Split parts(area.rows, ranks);
    const int own = (world().rank + chunk) % ranks;
    const int own_rows = parts.end(own) - parts.begin(own);
    const int rows = area.rows - own_rows;
    const std::byte* from = nullptr;
    std::byte* to = nullptr;
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < rows; first += comm::Loads::depth) {
      if (first % warp_size == 0) {
        const int index = std::min(first + lane, rows - 1);
        const int row = index < parts.begin(own) ? index : index + own_rows;
        const int rank = world().rank + parts.owner(row) - own;
        from = protocol.term_of(rank < 0 ? rank + ranks : rank - (rank < ranks ? 0 : ranks)) +
               offset_of(area.batch, area.row + row, area.column);
        to = protocol.output.matrix.at(area.batch, area.row + row, area.column);
      }
      const int count = 8 * lane < area.columns ? rows - first : 0;
      const int offset = lane * int{sizeof(Vector)};
      const comm::Loads loads(from, offset, count, first % warp_size);
      TILEWEFT_UNROLL
      for (int i = 0; i < comm::Loads::depth; ++i) {
        std::byte* const place = warp::pointer_of_lane(to, first % warp_size + i) + offset;
        if (i < count) *reinterpret_cast<Vector*>(place) = loads[i];
      }
    }
    ptx::sync_warp();
  }

  struct OutputPlace {
    int shift;  ///< Added to a term's column to give the output's.
    bool is_aligned;
    bool is_final;  ///< Whether the values already include the addends.
  };

  /// Sums `share` of the terms of `terms` ranks, from rank `first` on, into the output. With no terms it writes NaN.
  TILEWEFT_DEVICE void add_up(comm::Rectangle share, int first, int terms, OutputPlace place) const {
    const Matrix& d = protocol.output.matrix;
    const int top = protocol.task == Task::sum_shard ? protocol.split.begin(world().rank) : 0;
    const int left_out = protocol.pushes ? top : 0;  // A slot starts at its owner's first row.
    const auto start = [&](int term) { return protocol.term_of(first + term); };
    const bool is_plain = protocol.sums_plainly && terms > 0 && !place.is_final && share.columns % 8 == 0;
    const comm::PlainOutput plain{d.at(share.batch, share.row - top, share.column), pitch_of(d),
                                  protocol.task == Task::sum_part};
    share.row -= left_out;
    if (is_plain && d.dtype == DType::f16)
      return comm::sum_plainly<DType::f16>(protocol.slot, share, terms, start, plain);
    if (is_plain) return comm::sum_plainly<DType::bf16>(protocol.slot, share, terms, start, plain);
    comm::sum_rectangle(protocol.slot, share, protocol.lanes_go_down, terms, start,
                        [&](Octet& sums, int row_in_slot, int column) {
                          const int row = row_in_slot + left_out - top;
                          if (!place.is_final) add_addends(sums, protocol.output, share.batch, row, column);
                          store_in_row(sums, share.column + share.columns - column, d,
                                       d.at(share.batch, row, column + place.shift), place.is_aligned);
                          if (place.is_final || protocol.task != Task::sum_part) return;
                          with_type(protocol.slot.dtype, [&]<DType Type>() {
                            Packed<Type, 8>::store(protocol.slot.at(share.batch, row, column), sums.data());
                          });
                        });
  }

  [[nodiscard]] TILEWEFT_DEVICE std::int64_t offset_of(int batch, int row, int column) const {
    return protocol.slot.at(batch, row, column) - protocol.slot.data;
  }
  TILEWEFT_DEVICE static std::int64_t pitch_of(const Matrix& matrix) {
    return matrix.row_stride * size_of(matrix.dtype);
  }
};

}  // namespace tileweft::detail::distributed
