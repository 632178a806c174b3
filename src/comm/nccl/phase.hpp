#pragma once

#include <cstdint>

#include "tileweft/detail/segment.hpp"

namespace tileweft::detail::comm {

/// A GPU's progress through its calls over NCCL. Kernels write it for the host, which enforces the deadline.
struct Phase {
  std::uint64_t edges;  ///< The calls that have started plus the calls that have ended.
  Operation operation;

  [[nodiscard]] constexpr bool is_in_call() const { return edges % 2 == 1; }
  [[nodiscard]] constexpr std::uint64_t call() const { return (edges + 1) / 2; }

  [[nodiscard]] constexpr std::uint64_t pack() const { return edges << 8U | static_cast<std::uint8_t>(operation); }
  static constexpr Phase unpack(std::uint64_t word) { return {word >> 8U, static_cast<Operation>(word % 256)}; }
};

/// What a rank tells those of other domains before each exchange.
struct CallHeader {
  std::uint64_t arrival;  ///< The call's number and signature.
  std::uint64_t failure;  ///< What its domain has failed of, which spoils the data that it sends.
};

/// The parameters of the small kernels that run before, between and after NCCL's kernels in an exchange.
struct Bracket {
  enum class Kind : std::uint8_t {
    opening,   ///< Writes this rank's header, for NCCL to take to the others.
    checking,  ///< Reads theirs.
    closing,   ///< Tells the kernels that follow whether the data came.
  };

  Call call;
  Kind kind;
  int ranks;                 ///< In the whole world.
  CallHeader* headers;       ///< By rank.
  std::uint64_t* exchanges;  ///< How many this rank has finished.
};

}  // namespace tileweft::detail::comm
