#pragma once

#include "comm/trace.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::distributed {

/// Times a warp's activities and appends them to the trace. It does nothing if tracing is off.
class Stopwatch {
 public:
  /// In the trace, this kernel's blocks are numbered from `first_block`.
  TILEWEFT_DEVICE explicit Stopwatch(const comm::Trace& trace, int first_block = 0)
      : trace_(trace), first_block_(first_block) {
    restart();
  }

  TILEWEFT_DEVICE void restart() {
    if (trace_.events != nullptr) start_ = static_cast<std::uint32_t>(ptx::nanoseconds());
  }

  /// Warp-wide: records the time since the last lap as spent on `activity`.
  TILEWEFT_DEVICE void lap(comm::Activity activity, int row, int column) {
    if (trace_.events == nullptr) return;
    const std::uint64_t end = ptx::nanoseconds();
    if (ptx::lane_index() == 0) {
      if (const int place = ptx::increment_relaxed(*trace_.count); place < trace_.capacity) {
        trace_.events[place] = {end - (static_cast<std::uint32_t>(end) - start_),
                                end,
                                activity,
                                first_block_ + ptx::block_index(),
                                ptx::thread_index() / warp_size,
                                row,
                                column};
      }
    }
    ptx::sync_warp();
    start_ = static_cast<std::uint32_t>(end);
  }

 private:
  const comm::Trace& trace_;
  int first_block_;
  std::uint32_t start_ = 0;  ///< The clock's low half, to save a register. Laps therefore wrap at 4 seconds.
};

}  // namespace tileweft::detail::distributed
