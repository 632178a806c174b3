#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tileweft/detail/host_device.hpp"

// The memory that ranks share, as both the host and kernels see it. Each rank owns one *segment*, in three parts:
//
//     signals   Control | arrivals[2][ranks] | progress[ranks][max_channels] | barriers[ranks][max_workers + 1]
//     data      inbox | heap: staging, from the start ... symmetric memory, from the end
//     host      HostWords
//
// Peers write signals into a segment and its owner polls them, so that polling never crosses a link. Each signal is an
// aligned word with one writer and a value that only rises, so no link needs atomics. comm/signals.hpp has the
// protocol.

namespace tileweft::detail {

inline constexpr int max_ranks = 4096;
/// The most blocks of one rank that can take part in a call.
inline constexpr int max_workers = 1024;
/// A *channel* is a word in which one rank reports its progress to another. Each pair of ranks has this many.
inline constexpr int max_channels = 4 * max_workers;
/// The initial value of the rising counts. It lies just below the wrap-around, so that every test crosses it.
inline constexpr std::uint64_t first_epoch = ~std::uint64_t{0} - 20;

enum class Operation : std::uint8_t {
  all_gather,
  reduce_scatter,
  all_reduce,
  broadcast,
  barrier,
  all_gather_gemm,
  gemm_reduce_scatter,
  all_gather_k_gemm,
  gemm_all_scatter,
  gemm_all_reduce,
  w4a16_gemm_all_reduce,
  decode,
  dispatch,
  combine,
  parallel_experts,
  allocate,
  host_meeting,
  user_kernel,
};

/// Why a world failed. It packs into one word, so that one store publishes all of it; 0 is a healthy world.
struct Failure {
  enum class Cause : std::uint8_t {
    bad_argument,  ///< Only of a user's kernel, so it never packs to 0. `culprit` is an `Argument`, and `call` its
                   ///< value.
    timeout,
    mismatch,
    abandoned,
    no_atomics,
    too_many_blocks,
    transport,
    claimed,
  };
  enum class Argument : std::uint8_t { rank, own_rank, channel };

  Cause cause;
  Operation operation;
  int reporter;
  int culprit;
  std::uint32_t call;  ///< The call's number, or 0 outside a call.

  [[nodiscard]] TILEWEFT_HOST_DEVICE constexpr std::uint64_t pack() const {
    return static_cast<std::uint64_t>(cause) << 61U | static_cast<std::uint64_t>(operation) << 56U |
           static_cast<std::uint64_t>(reporter) << 44U | static_cast<std::uint64_t>(culprit) << 32U | call;
  }

  static constexpr Failure unpack(std::uint64_t word) {
    return {.cause = static_cast<Cause>(word >> 61U),
            .operation = static_cast<Operation>(word >> 56U & 31U),
            .reporter = static_cast<int>((word >> 44U) % max_ranks),
            .culprit = static_cast<int>((word >> 32U) % max_ranks),
            .call = static_cast<std::uint32_t>(word)};
  }
};

/// A rank's own state. Kernels advance `calls` and `epoch` themselves, so that a replayed CUDA graph is a new call.
struct alignas(128) Control {
  std::uint64_t failure;  ///< A packed `Failure`. Unused on the CPU.
  std::uint64_t calls;    ///< Calls that this rank has finished.
  std::uint64_t epoch;    ///< Advances by each finished call's `steps`. No report of those calls is above it.
  int finished_blocks;
  int waiting_blocks;  ///< Blocks that have reached a barrier of the whole grid.
  int roll_call;       ///< See `comm::RollCall`.
  /// The chunks of each phase that warps have claimed in this call. They have their own cache line, apart from
  /// `failure`, which every wait reads.
  alignas(128) std::array<int, 3> claims = {};
};

/// What the hosts of all ranks read and write without synchronising with a GPU.
struct HostWords {
  std::uint64_t failure;
  std::uint64_t is_gone;    ///< 1 once the rank's process has left the world.
  std::uint64_t heartbeat;  ///< Rises while that process runs.
  std::uint64_t phase;      ///< Over NCCL: the progress of the rank's GPU, as a packed `comm::Phase`.
  std::uint64_t meetings;   ///< How many times the rank has filled a mailbox; see `meet_on_host`.
  std::array<std::array<std::byte, 2032>, 2> mailboxes;
};

/// The word with which a rank announces that it has begun a call, and so has finished with its heap's earlier contents.
/// A rank cannot end a call before all ranks have begun it, so no rank is ever two calls ahead. Two slots are therefore
/// enough, and so is one byte of the call's number.
TILEWEFT_HOST_DEVICE constexpr std::uint64_t arrival_word(std::uint64_t call, std::uint64_t signature) {
  return signature << 8U | call % 256;
}
TILEWEFT_HOST_DEVICE constexpr bool is_arrival_for(std::uint64_t word, std::uint64_t call) {
  return word % 256 == call % 256;
}

/// Whether a rising count has reached `target`, even across its wrap.
TILEWEFT_HOST_DEVICE constexpr bool reached(std::uint64_t count, std::uint64_t target) {
  return static_cast<std::int64_t>(count - target) >= 0;
}

/// The index in `progress` at which `sender` reports on a channel.
TILEWEFT_HOST_DEVICE constexpr int progress_slot(int sender, int channel) { return sender * max_channels + channel; }
/// The index in `barriers` at which a block of `sender` counts. Block `max_workers` stands for the whole grid.
TILEWEFT_HOST_DEVICE constexpr int barrier_slot(int sender, int block) { return sender * (max_workers + 1) + block; }

/// Eight bytes of a message. Each word has four of them and a non-zero flag, so a reader needs no fence to trust them.
struct alignas(16) Packet {
  std::array<std::uint64_t, 2> words;
};
/// An inbox is [2][ranks][packets]. A packet is cleared once it has been read.
inline constexpr int inbox_packets = 1 << 17;

/// One rank's segment, at the addresses by which this rank reaches it.
struct Segment {
  Control* control;
  std::uint64_t* arrivals;
  std::uint64_t* progress;
  std::uint64_t* barriers;
  Packet* inbox;
  std::byte* heap;
  HostWords* host;
};

/// All that a kernel knows of its world. If NCCL joins parts of the world, this is only the rank's *domain*: the ranks
/// that map each other's memory, numbered from 0.
struct WorldHandle {
  int rank;
  int size;
  bool has_atomics;
  int first_rank;  ///< The whole world's number for rank 0.
  std::uint64_t timeout_nanoseconds;
  Segment own;
  const Segment* segments;  ///< By rank.

  /// The index in `arrivals` at which `sender` announces call number `call`.
  [[nodiscard]] TILEWEFT_HOST_DEVICE constexpr int arrival_slot(std::uint64_t call, int sender) const {
    return static_cast<int>(call % 2) * size + sender;
  }

  /// Translates an address in this rank's heap to the same offset in `peer`'s heap.
  [[nodiscard]] TILEWEFT_HOST_DEVICE constexpr std::byte* on_rank(const std::byte* address, int peer) const {
    return segments[peer].heap + (address - own.heap);
  }
};

/// One call on a world. Every field but `world` must be the same on all ranks.
struct Call {
  WorldHandle world;
  Operation operation;
  std::uint64_t signature;  ///< A hash of the operation and of everything that the ranks must agree on.
  int steps;                ///< Every step that the call reports is below this number.
};

}  // namespace tileweft::detail
