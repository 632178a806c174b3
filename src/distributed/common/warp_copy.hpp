#pragma once

#include <algorithm>
#include <array>

#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::warp {

/// A 2D copy of `count` rows of `bytes` each. Both pitches, and `to - from`, are multiples of 16 bytes.
struct Rows {
  std::byte* to;
  std::int64_t to_pitch;
  const std::byte* from;
  std::int64_t from_pitch;
  int count;
  std::int64_t bytes;
};

/// Loads that a lane keeps in flight: with few warps, latency limits the bandwidth.
inline constexpr int copy_depth = 8;

/// For one lane: copies `count` vectors at regular strides. `spoil` is ORed into each word, so ~0 writes NaN.
TILEWEFT_DEVICE void copy_run(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
                              int count, std::uint32_t spoil) {
  TILEWEFT_NO_UNROLL
  for (; count > 0; count -= copy_depth) {
    std::array<Vector, copy_depth> held{};
    TILEWEFT_UNROLL
    for (int i = 0; i < copy_depth; ++i, from = ptx::advance(from, from_step)) {
      if (i < count) held[i] = *reinterpret_cast<const Vector*>(from);
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < copy_depth; ++i, to = ptx::advance(to, to_step)) {
      const auto [x, y, z, w] = held[i].words;
      if (i < count) *reinterpret_cast<Vector*>(to) = {{x | spoil, y | spoil, z | spoil, w | spoil}};
    }
  }
}

/// Copies rows of whole vectors. A lone warp is slow at address arithmetic, so each lane copies runs of constant
/// stride: along the rows if they are long, and otherwise down the columns.
TILEWEFT_DEVICE void copy_vectors(const Rows& rows, std::uint32_t spoil) {
  constexpr int sweep = warp_size * sizeof(Vector);
  const auto vectors = static_cast<int>(rows.bytes / sizeof(Vector));
  const int sweeps = (vectors + warp_size - 1) / warp_size;
  const bool along = sweeps >= std::min(int{rows.count}, int{copy_depth});
  // Short rows are taken four at a time.
  const int down = !along && vectors <= warp_size / 4 ? 2 : 0;
  const int lane_row = ptx::lane_index() >> (5 - down);
  const int lane_vector = ptx::lane_index() & ((warp_size >> down) - 1);
  TILEWEFT_NO_UNROLL
  for (int run = 0; run < (along ? rows.count : sweeps); ++run) {
    const int row = along ? run : lane_row;
    const int vector = along ? lane_vector : run * warp_size + lane_vector;
    const int count =
        along ? (vectors - vector + warp_size - 1) / warp_size : (rows.count - row + (1 << down) - 1) >> down;
    copy_run(rows.to + row * rows.to_pitch + vector * sizeof(Vector), along ? sweep : rows.to_pitch * (1 << down),
             rows.from + row * rows.from_pitch + vector * sizeof(Vector), along ? sweep : rows.from_pitch * (1 << down),
             vector < vectors ? count : 0, spoil);
  }
}

/// Warp-wide: copies with ordinary loads and stores, which work over any link. If `is_valid` is false, it writes NaN
/// instead. It ends by synchronising the warp, so any one lane may then signal for all.
TILEWEFT_DEVICE void copy(const Rows& rows, bool is_valid = true) {
  constexpr int vector = sizeof(Vector);
  const std::uint32_t spoil = is_valid ? 0U : ~0U;
  const auto to_boundary = static_cast<int>(-reinterpret_cast<std::uintptr_t>(rows.from) % vector);
  const int head = rows.bytes < to_boundary ? static_cast<int>(rows.bytes) : to_boundary;
  const auto tail = static_cast<int>((rows.bytes - head) % vector);
  if (const int lane = ptx::lane_index(); lane < head + tail) {
    const std::int64_t byte = lane < head ? lane : rows.bytes - (lane - head) - 1;
    TILEWEFT_NO_UNROLL
    for (int row = 0; row < rows.count; ++row)
      rows.to[row * rows.to_pitch + byte] = rows.from[row * rows.from_pitch + byte] | static_cast<std::byte>(spoil);
  }
  copy_vectors({rows.to + head, rows.to_pitch, rows.from + head, rows.from_pitch, rows.count, rows.bytes - head - tail},
               spoil);
  ptx::sync_warp();
}

}  // namespace tileweft::detail::warp
