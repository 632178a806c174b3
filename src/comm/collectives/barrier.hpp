#pragma once

#include <cstdint>

#include "tileweft/detail/segment.hpp"

namespace tileweft::detail {
struct Queue;
}

namespace tileweft::detail::comm {

struct WorldState;

/// An unfused call is an opening and a closing barrier, between which the ranks may read each other's heaps.
struct Barrier {
  enum class Kind : std::uint8_t {
    opening,
    closing,
    alone,  ///< A whole call, which moves no data.
  };

  Call call;  ///< It has one step, or none if the kind is `alone`.
  Kind kind;
};

/// The parameters of a kernel that does nothing.
struct Nothing {};

/// Runs a barrier on either back end. If a rank is late or makes a different call, it fails the world and returns.
void pass_barrier(const WorldState& world, const Queue& queue, const Barrier& barrier);

}  // namespace tileweft::detail::comm
