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
  int row;  ///< Where the tile or parcel starts.
  int column;
};

/// Room for events, on the GPU. Without any, a kernel reads no clock.
struct Trace {
  TraceEvent* events = nullptr;
  int* count = nullptr;  ///< It goes on rising once the room is full.
  int capacity = 0;
};

}  // namespace tileweft::detail::comm
