#pragma once

#include <cstdint>

#include "tileweft/detail/segment.hpp"

namespace tileweft::detail {
struct Queue;
}

namespace tileweft::detail::comm {

struct WorldState;

/// An unfused call is two barriers, between which the ranks may read each other's heaps.
struct Barrier {
  enum class Kind : std::uint8_t {
    opening,
    closing,
    alone,  ///< A whole call, which moves no data.
  };

  Call call;  ///< Of one step, or of none if `alone`.
  Kind kind;
};

/// The parameters of a kernel that does nothing.
struct Nothing {};

/// On either back end. If a rank is late or disagrees, it fails the world and returns.
void pass_barrier(const WorldState& world, const Queue& queue, const Barrier& barrier);

}  // namespace tileweft::detail::comm
