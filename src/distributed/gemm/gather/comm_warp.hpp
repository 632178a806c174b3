#pragma once

#include "distributed/common/transfer.hpp"
#include "distributed/common/warp_copy.hpp"
#include "distributed/gemm/gather/params.hpp"

namespace tileweft::detail::distributed {

/// A communication warp of an all-gather. See `GatherProtocol`.
struct GatherCommWarp {
  const GatherProtocol& protocol;
  const Transfer& transfer;
  Stopwatch& stopwatch;
  /// Whether every rank has begun this call, so that their heaps may be accessed.
  bool met;

  TILEWEFT_DEVICE void move_chunk(Phase phase, int number) const {
    const WorldHandle& world = protocol.transfer.call.world;
    const GatherProtocol::Chunk chunk = protocol.chunk(phase, number);
    const bool sends = phase == Phase::send;
    const int other = (protocol.rank + (sends ? protocol.ranks - chunk.distance : chunk.distance)) % protocol.ranks;
    const int peer = other % world.size;
    const comm::Rectangle area = protocol.contents(chunk, sends ? protocol.rank : other);
    bool is_valid = met;
    if (!sends && protocol.transfer.chunks[0] > 0) {
      is_valid = met && Transfer::await_all(0, 1, [&](int) {
                   return transfer.await_chunk(peer, Phase::send, protocol.number(Phase::send, chunk));
                 });
      stopwatch.lap(comm::Activity::wait, area.row, area.column);
    }

    const Matrix& whole = protocol.whole;
    std::byte* const in_copy = whole.at(area.batch, area.row, area.column);
    std::byte* const in_heap =
        protocol.transfer.heap_of(sends == protocol.pulls ? world.rank : peer) + (in_copy - whole.data);
    const std::int64_t element = size_of(whole.dtype);
    const std::int64_t pitch = whole.row_stride * element;
    // Copy once, unless NCCL has. If the world turns out to have failed during a receive, go round again and write NaN.
    TILEWEFT_NO_UNROLL
    for (bool is_due = is_valid ? in_heap != in_copy : !sends; is_due; is_valid = is_valid && !is_due) {
      warp::copy(
          {sends ? in_heap : in_copy, pitch, sends ? in_copy : in_heap, pitch, area.rows, area.columns * element},
          is_valid);
      is_due = is_valid && !sends && !transfer.is_healthy();
    }
    if (is_valid) transfer.report_chunk(phase, number, sends);
    stopwatch.lap(sends ? comm::Activity::send : comm::Activity::receive, area.row, area.column);
  }
};

}  // namespace tileweft::detail::distributed
