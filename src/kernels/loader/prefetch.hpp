#pragma once

#include "kernels/loader/prefetch_params.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {

/// Called by `Threads` threads of every block. A stream has at most `Lines` lines, and a thread for each.
template <int Threads, int Lines>
TILEWEFT_DEVICE void prefetch_streams(const PrefetchParams& params, unsigned thread) {
  constexpr int block_streams = Threads / Lines;
  const auto line = static_cast<int>(thread % Lines);
  if (line >= params.lines || ptx::block_index() >= params.blocks) return;
  TILEWEFT_NO_UNROLL
  for (int stream = ptx::block_index() * block_streams + static_cast<int>(thread / Lines); stream < params.streams;
       stream += params.blocks * block_streams) {
    const int part = params.rows.divide(stream);
    const int row = stream - part * params.rows.value();
    const std::byte* const start = row < params.a.count ? params.a.first + row * params.a.stride
                                                        : params.b.first + (row - params.a.count) * params.b.stride;
    const auto step = static_cast<int>(static_cast<float>(part) * params.parts.steps);
    ptx::prefetch_line(start + (std::int64_t{step} * params.parts.step_bytes + line * PrefetchParams::line_bytes));
  }
}

}  // namespace tileweft::detail
