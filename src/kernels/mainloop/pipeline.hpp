#pragma once

#include <array>

#include "tileweft/detail/ptx/mbarrier.hpp"

namespace tileweft::detail {

/// The mbarriers of a ring of buffers, the *stages*, which a producer fills and consumers drain:
///
///     producer    wait_until_empty -> start the loads, which complete on `full`
///     consumers   wait_until_full  -> read the stage -> arrive on `empty`
template <int Stages>
struct Pipeline {
  /// A thread's position in the ring. `parity` flips on each lap, and selects the mbarrier phase to wait for.
  struct Cursor {
    int stage = 0;
    int parity = 0;

    /// Moves to the next stage. A ring may use only its first `stages`.
    TILEWEFT_DEVICE void advance(int stages = Stages) {
      if (++stage < stages) return;
      stage = 0;
      parity ^= 1;
    }

    /// Moves on by at most one lap, which is quicker than `skip`.
    TILEWEFT_DEVICE void hop(int count) {
      if (count == 0) return;
      stage += count;
      if (stage >= Stages) *this = {stage - Stages, parity ^ 1};
    }

    TILEWEFT_DEVICE void skip(int count) {
      parity ^= (stage + count) / Stages % 2;
      stage = (stage + count) % Stages;
    }
  };

  std::array<Mbarrier, Stages> full;
  std::array<Mbarrier, Stages> empty;

  /// Called by one thread. A stage is full after `fillers` arrivals, and empty again after `drainers`.
  TILEWEFT_DEVICE void init(int fillers, int drainers) {
    TILEWEFT_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::init(full[stage], fillers);
      ptx::init(empty[stage], drainers);
    }
  }

  /// Returns at once on the first lap, since all stages start empty.
  TILEWEFT_DEVICE void wait_until_empty(Cursor at) { ptx::wait(empty[at.stage], at.parity ^ 1); }
  TILEWEFT_DEVICE void wait_until_full(Cursor at) { ptx::wait(full[at.stage], at.parity); }
};

}  // namespace tileweft::detail
