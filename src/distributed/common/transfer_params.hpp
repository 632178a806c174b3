#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "comm/trace.hpp"
#include "kernels/mainloop/params.hpp"
#include "tileweft/detail/segment.hpp"

// Couriers move a matrix in numbered *parcels*, over up to three *legs*. Any warp may carry any parcel, so the same
// journey can be made by a GEMM's spare warps, by blocks that compute nothing, or by a kernel of its own.

namespace tileweft::detail::distributed {

/// In the order in which a parcel goes through them.
enum class Phase : std::uint8_t { send, receive, collect };
inline constexpr int phase_count = 3;

struct TransferParams {
  Call call = {};
  /// By leg. The legs that have any follow one another.
  std::array<int, phase_count> chunks = {};
  int blocks = 0;  ///< Of all the kernels that take part.
  /// How many of the GEMM's spare warps start at each leg. Unless there are none, each leg with parcels has some.
  std::array<int, phase_count> spare_warps = {};
  /// The leg at which consumers start once they have no more tiles, or `phase_count` if they are not needed.
  int assisted_phase = phase_count;
  /// Whether the couriers are a kernel that runs beside the GEMM's.
  bool runs_beside = false;
  /// If it is not 0, senders rest when a report takes longer than this, since the link is then full.
  int calm_nanoseconds = 0;
  comm::Trace trace = {};
  /// A copy of the first ranks' pointers. Polling keeps emptying L1, so each use of the world's would wait for L2.
  static constexpr int copied_heaps = 8;
  std::array<std::byte*, copied_heaps> heaps = {};

  [[nodiscard]] constexpr std::byte* heap_of(int rank) const {
    return rank < copied_heaps ? heaps[rank] : call.world.segments[rank].heap;
  }

  [[nodiscard]] constexpr int first_phase() const { return chunks[0] > 0 ? 0 : 1; }

  /// The leg at which a warp starts, if all that there are take the legs in turn.
  [[nodiscard]] constexpr int round_robin_phase(int warp) const {
    int last = chunks[1] > 0 ? 1 : 0;
    if (chunks[2] > 0) last = 2;
    return last > first_phase() ? first_phase() + warp % (last - first_phase() + 1) : first_phase();
  }

  /// The same for a spare warp. It is `phase_count` for one that is not needed.
  [[nodiscard]] constexpr int phase_of_spare(int number) const {
    const auto [first, second, third] = spare_warps;
    return (number >= first ? 1 : 0) + (number >= first + second ? 1 : 0) + (number >= first + second + third ? 1 : 0);
  }
};

/// A kernel of nothing but couriers. Its clusters take as much of the GPU as a GEMM's, so that they keep none of
/// another rank's from starting.
struct CommKernel {
  static constexpr int warps = 16;
  static constexpr int cluster_blocks = wide_tiling.cluster_blocks();

  static std::string name(std::string_view kernel, Tier tier) {
    return std::string(kernel) + "_" + std::string(name_of(tier));
  }
};

}  // namespace tileweft::detail::distributed
