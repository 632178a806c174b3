#pragma once

#include "comm/signals.hpp"
#include "distributed/common/stopwatch.hpp"
#include "distributed/common/transfer_params.hpp"

namespace tileweft::detail::distributed {

/// The signals of a call that moves its data in chunks. A report is a release store of a rising step number to a
/// channel (see `comm::Signals`). There are four sets of channels:
///
///     tiles      block b reports that it has stored its nth output tile as step n of channel b
///     send       chunk c has been sent: step c / 1024 of channel c % 1024
///     receive    chunk c has been received: likewise
///     closing    one channel, for the barrier that ends the call. The collect phase needs no reports
class Transfer : public comm::Signals {
 public:
  TILEWEFT_DEVICE explicit Transfer(const TransferParams& params) : comm::Signals(params.call), params_(params) {}

  /// For one thread: waits until `sender` has finished `phase` of `chunk`. Returns false if the world fails first.
  [[nodiscard]] TILEWEFT_DEVICE bool await_chunk(int sender, Phase phase, int chunk) const {
    return await(sender, channel_of(phase, chunk), chunk / max_workers);
  }

  /// Warp-wide: reports that this rank has finished `phase` of `chunk`, to itself and optionally to its peers.
  TILEWEFT_DEVICE void report_chunk(Phase phase, int chunk, bool to_peers) const {
    // A report also covers the earlier chunks of its channel, and their reports must not overwrite it. So first wait
    // for this rank's own copy of the channel's previous report, which is stored after the peers' copies.
    const bool is_next =
        chunk < max_workers || ptx::lane_index() != 0 || await_chunk(world().rank, phase, chunk - max_workers);
    ptx::sync_warp();
    if (!ptx::all_lanes(is_next)) return;
    const bool is_last = chunk >= params_.chunks[static_cast<int>(phase)] - max_workers;
    const int rest = to_peers ? report_and_pace(channel_of(phase, chunk), chunk / max_workers, is_last) : 0;
    if ((!to_peers || !is_last) && ptx::lane_index() == 0)
      report(world().rank, channel_of(phase, chunk), chunk / max_workers);
    if (rest > 0) ptx::rest(rest);
    ptx::sync_warp();
  }

  TILEWEFT_DEVICE void report_to_all(int channel, int step, bool to_self = true) const {
    for (int peer = ptx::lane_index(); peer < world().size; peer += warp_size) {
      if (to_self || peer != world().rank) report(peer, channel, step);
    }
    ptx::sync_warp();
  }

  /// Warp-wide: whether the world has not failed. A rank that has failed may reuse its heap, so data that was read from
  /// a peer's heap is valid only if this still holds after the read.
  [[nodiscard]] TILEWEFT_DEVICE bool is_healthy() const { return ptx::all_lanes(!has_failed(world())); }

  /// Warp-wide: the lanes share out the waits `has_come(i)` for i in [begin, end). Returns whether all succeeded.
  template <class HasCome>
  [[nodiscard]] TILEWEFT_DEVICE static bool await_all(int begin, int end, const HasCome& has_come) {
    bool arrived = true;
    TILEWEFT_NO_UNROLL
    for (int i = begin + ptx::lane_index(); i < end && arrived; i += warp_size) arrived = has_come(i);
    ptx::sync_warp();
    return ptx::all_lanes(arrived);
  }

  /// Ends the call. Every thread of every block calls it when done. The rank's last block waits at a barrier with the
  /// other ranks, because until they are done too they may access this rank's heap.
  TILEWEFT_DEVICE static void close(const TransferParams& params) {
    ptx::sync_block();
    if (ptx::thread_index() >= warp_size) return;
    const bool stays = ptx::lane_index() != 0 || is_last_block(params.call, params.blocks);
    ptx::sync_warp();
    if (!ptx::all_lanes(stays)) return;
    comm::Signals(params.call).barrier(channel_of(Phase::collect, 0));
    if (ptx::lane_index() != 0) return;
    params.call.world.own.control->claims = {};
    params.call.world.own.control->roll_call = 0;
    open_next(params.call);
  }

 private:
  /// Reports to the ranks, and returns the nanoseconds for which a sender should then back off. Stores that queue for
  /// the host link also slow the GEMM's loads, by half or more. A report lands behind those stores, so the time that it
  /// takes beyond `calm_nanoseconds` measures the queue.
  [[nodiscard]] TILEWEFT_DEVICE int report_and_pace(int channel, int step, bool to_self) const {
    const int calm = params_.calm_nanoseconds;
    constexpr std::int64_t most_late = 10000;
    constexpr int gain = 8;
    const std::uint64_t start = calm > 0 ? ptx::nanoseconds() : 0;
    report_to_all(channel, step, to_self);
    if (calm == 0) return 0;
    return gain * static_cast<int>(
                      std::min(static_cast<std::int64_t>(ptx::nanoseconds() - start) - calm, std::int64_t{most_late}));
  }

  TILEWEFT_DEVICE static int channel_of(Phase phase, int chunk) {
    return (static_cast<int>(phase) + 1) * max_workers + chunk % max_workers;
  }

  [[nodiscard]] TILEWEFT_DEVICE const WorldHandle& world() const { return params_.call.world; }

  const TransferParams& params_;
};

/// Warp-wide: the loop of a communication warp. It claims and moves chunks, from phase `first` on, until none is left.
/// Chunks are claimed in order, and a chunk waits only for output tiles and for earlier phases. So there is no deadlock
/// if some warp starts at each phase, or if all warps start at the first.
template <class CommWarp, class Protocol>
TILEWEFT_DEVICE void move_chunks(const Protocol& protocol, int first, int first_block = 0) {
  const TransferParams& params = protocol.transfer;
  if (first == phase_count) return;
  const Transfer transfer(params);
  Stopwatch stopwatch(params.trace, first_block);
  const CommWarp comm_warp{protocol, transfer, stopwatch, transfer.meet()};
  TILEWEFT_NO_UNROLL
  for (int phase = first; phase < phase_count && params.chunks[phase] > 0;) {
    int& claims = params.call.world.own.control->claims[phase];
    const int chunk = ptx::broadcast(ptx::lane_index() == 0 ? ptx::increment_relaxed(claims) : 0, 0);
    if (chunk < params.chunks[phase]) {
      comm_warp.move_chunk(static_cast<Phase>(phase), chunk);
    } else {
      ++phase;
    }
  }
}

}  // namespace tileweft::detail::distributed
