#pragma once

#include <cstdint>

// A record of what the warps of the GEMMs across ranks spend their time on.

namespace tileweft::detail::comm {

enum class Activity : std::uint8_t {
  compute,
  store,  ///< An epilogue that keeps its tile on this rank.
  wait,
  send,
  sum,
  receive,
};

struct TraceEvent {
  std::uint64_t begin;  ///< In nanoseconds, on the GPU's clock.
  std::uint64_t end;
  Activity activity;
  int block;
  int warp;
  int row;  ///< With `column`, where the tile or chunk starts.
  int column;
};

/// A buffer for events, on the GPU. If `events` is null, a kernel does not read the clock.
struct Trace {
  TraceEvent* events = nullptr;
  int* count = nullptr;  ///< Keeps rising after the buffer is full.
  int capacity = 0;
};

}  // namespace tileweft::detail::comm
