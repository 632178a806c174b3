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

/// The parameters of the small kernels that run before, between and after NCCL's kernels in a call.
struct Bracket {
  enum class Kind : std::uint8_t {
    opening,   ///< Writes the call's signature in this rank's slot of the arrivals, for NCCL to take to the others.
    checking,  ///< Compares the ranks' signatures.
    closing,   ///< Tells the kernels that follow whether the data came.
  };

  Call call;
  Kind kind;
};

}  // namespace tileweft::detail::comm
