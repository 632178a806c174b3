#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "comm/trace.hpp"
#include "kernels/mainloop/params.hpp"
#include "tileweft/detail/segment.hpp"

// A *transfer* moves a matrix between ranks in numbered *chunks*, through up to three *phases*. A *communication warp*
// claims the next chunk of a phase from a counter, waits until its data is ready, moves it, and reports that to whoever
// needs it (transfer.hpp). `GatherProtocol` and `ScatterProtocol` say what the chunks and phases are for each
// operation.
//
// Any warp may move any chunk, so the host picks the communication warps at run time: a GEMM's *spare* warps (those of
// the producer warpgroup that do not load), its consumers once they have no more tiles, blocks that compute nothing, or
// a separate kernel.

namespace tileweft::detail::distributed {

/// In the order in which a chunk goes through them.
enum class Phase : std::uint8_t { send, receive, collect };
inline constexpr int phase_count = 3;

struct TransferParams {
  Call call = {};
  /// The number of chunks in each phase. The phases that have chunks are consecutive.
  std::array<int, phase_count> chunks = {};
  int blocks = 0;  ///< The total over all kernels of this rank that take part in the call.
  /// How many of the GEMM's spare warps start at each phase. Unless all are 0, each phase with chunks has a warp.
  std::array<int, phase_count> spare_warps = {};
  /// The phase at which consumer warps start once they have no more tiles, or `phase_count` if they are not needed.
  int assisted_phase = phase_count;
  /// Whether the communication warps are a separate kernel that runs concurrently with the GEMM.
  bool runs_beside = false;
  /// How long a report takes on an idle link. Senders back off when one takes longer. 0 turns the backoff off.
  int calm_nanoseconds = 0;
  comm::Trace trace = {};
  /// A copy of the first ranks' heap pointers. Polling keeps invalidating L1, so each read of the world's table in
  /// global memory would wait for L2.
  static constexpr int copied_heaps = 8;
  std::array<std::byte*, copied_heaps> heaps = {};

  [[nodiscard]] constexpr std::byte* heap_of(int rank) const {
    return rank < copied_heaps ? heaps[rank] : call.world.segments[rank].heap;
  }

  [[nodiscard]] constexpr int first_phase() const { return chunks[0] > 0 ? 0 : 1; }

  /// The phase at which a warp starts, if the warps are spread round-robin over the phases that have chunks.
  [[nodiscard]] constexpr int round_robin_phase(int warp) const {
    int last = chunks[1] > 0 ? 1 : 0;
    if (chunks[2] > 0) last = 2;
    return last > first_phase() ? first_phase() + warp % (last - first_phase() + 1) : first_phase();
  }

  /// The phase at which the grid's spare warp `number` starts, or `phase_count` if that warp is not needed.
  [[nodiscard]] constexpr int phase_of_spare(int number) const {
    const auto [first, second, third] = spare_warps;
    return (number >= first ? 1 : 0) + (number >= first + second ? 1 : 0) + (number >= first + second + third ? 1 : 0);
  }
};

/// The shape of a kernel that has only communication warps. Its clusters occupy as much of the GPU as a GEMM's do, so
/// that they cannot keep the clusters of another rank on the same GPU from starting.
struct CommKernel {
  static constexpr int warps = 16;
  static constexpr int cluster_blocks = wide_tiling.cluster_blocks();

  static std::string name(std::string_view kernel, Tier tier) {
    return std::string(kernel) + "_" + std::string(name_of(tier));
  }
};

}  // namespace tileweft::detail::distributed
