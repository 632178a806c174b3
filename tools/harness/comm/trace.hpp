#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "comm/trace.hpp"
#include "tileweft/world.hpp"

namespace tileweft::harness {

struct RankTrace {
  std::vector<detail::comm::TraceEvent> events;  ///< Their times count from the first event on that GPU.
  int dropped = 0;                               ///< For lack of room.
};

/// Every rank calls it, and gets every rank's record of the GEMM that `enqueue` puts on the world's stream.
std::vector<RankTrace> record_trace(World& world, const std::function<void()>& enqueue, int capacity = 1 << 18);

/// In the Trace Event format, which Perfetto opens. A rank is a process, and a warp a thread.
std::string trace_json(std::span<const RankTrace> ranks);

}  // namespace tileweft::harness
