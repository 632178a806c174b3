#pragma once

#include "gemm/grouped/kernel/scheduler.hpp"
#include "kernels/mainloop/pipeline.hpp"
#include "kernels/mainloop/warp_arrival.hpp"
#include "tileweft/detail/ptx/annotations.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/tma.hpp"

// The dynamic tile scheduler. A block that is ready for more work draws the next span from a counter, so it does not
// matter when a block starts, or how long its tiles take.

namespace tileweft::detail::grouped {

/// In shared memory. One producer warp, the *dealer*, passes the block's spans to all warps that work on them.
struct TileQueue {
  static constexpr int depth = 4;

  std::array<Span, depth> spans;  ///< One without rows ends the queue.
  Pipeline<depth> pipeline;
  int late_row;  ///< See `Handover`.

  /// By one thread, for so many warps.
  TILEWEFT_DEVICE void init(int warps) { pipeline.init(1, warps); }
};

/// A warp's walk through its block's `TileQueue`. Every method is warp-wide. A span is dealt only once its operands may
/// be read, so no other thread waits for the kernel before.
template <bool HasTma>
class QueuedSpans {
 public:
  TILEWEFT_DEVICE QueuedSpans(const RowSchedule& schedule, TileQueue& queue, bool deals)
      : schedule_(schedule), queue_(queue), deals_(deals) {
    ptx::run_beside_earlier_kernel();
    if (deals) open();
  }

  /// The broadcasts let the compiler keep the span, and the loops over it, in uniform registers.
  TILEWEFT_DEVICE Span next() {
    if (deals_) deal();
    queue_.pipeline.wait_until_full(cursor());
    const auto [group, row, end, column] = queue_.spans[cursor().stage];
    const Span span{uniform(group), uniform(row), uniform(end), uniform(column)};
    arrive_as_warp(queue_.pipeline.empty[cursor().stage]);
    ++taken_;
    return span;
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE Pipeline<TileQueue::depth>::Cursor cursor() const {
    return {static_cast<int>(taken_ % TileQueue::depth), static_cast<int>(taken_ / TileQueue::depth % 2)};
  }

  TILEWEFT_DEVICE static int uniform(int value) { return ptx::broadcast(value, 0); }

  TILEWEFT_DEVICE void open() {
    const Handover& handover = schedule_.handover;
    if (handover.side != Handover::Side::takes) ptx::wait_for_earlier_kernel();
    if (handover.side == Handover::Side::gives) ptx::let_next_kernel_start();
    // The first bands come into L1 along with their count, and not after it. Some may not have been written.
    constexpr int line_bands = line_bytes / sizeof(Band);
    const int band_row =
        schedule_.list.bands[std::min(ptx::lane_index() * line_bands, schedule_.list.most_row_tiles - 1)].row;
    row_tiles_ = uniform(schedule_.list.counters->row_tiles);
    uniform(band_row);
    if (handover.side == Handover::Side::takes) ready_rows_ = 0;
  }

  /// A block's first span is its own, and the counter deals the rest.
  TILEWEFT_DEVICE void deal() {
    const int own = ptx::block_index() - schedule_.fetching_blocks;
    const int number =
        taken_ == 0 && own >= 0 ? own : ptx::block_count() - schedule_.fetching_blocks + draw(*schedule_.drawn);
    const int early_tiles = row_tiles_ - schedule_.handover.late_tiles;
    const bool has_early_rows = schedule_.handover.side != Handover::Side::none && early_tiles > 0;
    const int late_row = has_early_rows ? schedule_.list.bands[early_tiles].row : 0;
    const Span next = number < row_tiles_ * schedule_.spans_across.value() ? span_of(schedule_, number) : Span{};
    const int rows = std::min(next.end, next.row + schedule_.tiling.rows) + schedule_.handover.spare_rows;
    if (ptx::all_lanes(!next.is_empty() && rows > ready_rows_)) await_rows(uniform(rows), uniform(late_row));
    queue_.pipeline.wait_until_empty(cursor());
    if (ptx::elect_one()) {
      if (taken_ == 0) queue_.late_row = late_row;
      queue_.spans[cursor().stage] = next;
      ptx::arrive(queue_.pipeline.full[cursor().stage]);
    }
    if constexpr (HasTma) {
      if (next.is_empty()) prefetch_next_weights(number - row_tiles_ * schedule_.spans_across.value());
    }
    ptx::sync_warp();
  }

  /// For the block that has run out of work in this `place`. A lane takes one piece.
  TILEWEFT_DEVICE void prefetch_next_weights(int place) const {
    const Handover& handover = schedule_.handover;
    const int piece = place * warp_size + ptx::lane_index();
    const int row_tile = handover.group_pieces.divide(piece);
    if (handover.next_weights == nullptr || row_tile >= row_tiles_) return;
    const int at = (piece - row_tile * handover.group_pieces.value()) * Handover::piece_bytes;
    ptx::bulk_prefetch(handover.next_weights + schedule_.list.bands[row_tile].group * handover.group_bytes + at,
                       Handover::piece_bytes);
  }

  /// Waits until the product before has written its first `rows`.
  TILEWEFT_DEVICE void await_rows(int rows, int late_row) {
    const int& late_warps = schedule_.list.counters->late_warps;
    if (rows <= late_row) {
      while (!ptx::all_lanes(ptx::read_counter(late_warps) == schedule_.handover.warps)) ptx::pause(100);
      ready_rows_ = late_row;
    } else {
      ptx::wait_for_earlier_kernel();
      ready_rows_ = std::numeric_limits<int>::max();
    }
    if constexpr (HasTma) ptx::fence_global_for_tma();
  }

  const RowSchedule& schedule_;
  TileQueue& queue_;
  bool deals_;
  unsigned taken_ = 0;  ///< The spans so far.
  // The dealer's:
  int row_tiles_ = 0;
  int ready_rows_ = std::numeric_limits<int>::max();  ///< Those of the left operand that are known to be written.
};

/// The same walk, tile by tile.
class QueuedTiles {
 public:
  TILEWEFT_DEVICE QueuedTiles(const RowSchedule& schedule, TileQueue& queue, bool deals)
      : schedule_(schedule), spans_(schedule, queue, deals) {}

  [[nodiscard]] TILEWEFT_DEVICE QueuedTiles begin() const { return *this; }
  [[nodiscard]] static constexpr TileRange::End end() { return {}; }

  /// It is the test for the end that waits for the next span.
  TILEWEFT_DEVICE bool operator!=(TileRange::End /*end*/) {
    if (span_.column < end_column_) return true;
    span_ = spans_.next();
    end_column_ = end_column(schedule_, span_);
    return !span_.is_empty();
  }
  TILEWEFT_DEVICE GroupTile operator*() const { return first_tile(schedule_, span_); }
  TILEWEFT_DEVICE void operator++() { span_.column += schedule_.tiling.columns; }

 private:
  const RowSchedule& schedule_;
  QueuedSpans<true> spans_;
  Span span_;  ///< What is left of it.
  int end_column_ = 0;
};

/// A consumer warp's part in a `Handover` that its product gives. Every method is warp-wide, and calls `flush` if the
/// warp's results so far must now be in global memory.
class HandoverSignal {
 public:
  TILEWEFT_DEVICE HandoverSignal(const RowSchedule& schedule, const TileQueue& queue)
      : schedule_(schedule), queue_(queue), is_due_(schedule.handover.side == Handover::Side::gives) {}

  TILEWEFT_DEVICE void before(int row, const auto& flush) {
    if (is_due_ && ptx::all_lanes(row >= queue_.late_row)) send(flush);
  }

  /// After the last tile.
  TILEWEFT_DEVICE void send(const auto& flush) {
    if (!is_due_) return;
    is_due_ = false;
    flush();
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::add_to_counter(schedule_.list.counters->late_warps, 1);
    ptx::sync_warp();
  }

 private:
  const RowSchedule& schedule_;
  const TileQueue& queue_;
  bool is_due_;
};

/// The queue as a part of `GemmKernel`. A warpgroup may skip a tile whose rows end before its own. The other then has
/// the tensor cores to itself.
template <class Shape>
struct QueueScheduler {
  static constexpr int teams = 1;
  using Shared = TileQueue;

  TILEWEFT_DEVICE static void init(Shared& queue, int warps) { queue.init(warps); }
  TILEWEFT_DEVICE static QueuedTiles tiles_of(const RowSchedule& schedule, Shared& queue, bool deals) {
    return {schedule, queue, deals};
  }

  TILEWEFT_DEVICE QueueScheduler(Shared& /*queue*/, int /*team*/) {}

  TILEWEFT_DEVICE static void dispatch(const GroupTile& tile, const auto& compute, const auto& skip) {
    if constexpr (Shape::rows > Hopper::short_rows) {
      // The first warpgroup is the producer's.
      const int first_row = (ptx::thread_index() / (warps_per_warpgroup * warp_size) - 1) * Hopper::short_rows;
      if (ptx::all_lanes(first_row >= tile.multiplied_rows)) return skip(tile);
    }
    compute.template operator()<Shape::columns>(tile);
  }
  TILEWEFT_DEVICE static void wait_for_turn() {}
  TILEWEFT_DEVICE static void end_turn() {}
};

}  // namespace tileweft::detail::grouped
