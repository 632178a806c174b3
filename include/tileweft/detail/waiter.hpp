#pragma once

#include <cstdint>

#include "tileweft/detail/ptx/annotations.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail {

TILEWEFT_DEVICE bool has_failed(const WorldHandle& world) {
  const bool failed = ptx::load_relaxed(world.own.control->failure) != 0;
  if (failed) ptx::expect_races();
  return failed;
}

/// A thread's wait for another rank, which ends at the world's deadline or when the world fails.
struct Waiter {
  const WorldHandle& world;
  Operation operation = Operation::user_kernel;
  std::uint64_t call = 0;

  /// Polls until `has_come()`. Returns false if the world fails first. At the deadline, it blames `late_rank()`.
  template <class HasCome, class LateRank>
  [[nodiscard]] TILEWEFT_DEVICE bool until(int peer, const HasCome& has_come, const LateRank& late_rank) const {
    // Reading the host's words crosses PCIe, so it is done only about once a millisecond.
    constexpr std::uint32_t polls_per_check = 1024;
    // The clock is first read at the first check. If it were read here, ptxas 13.0 could put the read between the first
    // poll and the arithmetic for its address, and leave that arithmetic too few cycles: on Hopper, the load then uses
    // a stale half of the address.
    std::uint64_t start = 0;
    bool is_gone = false;
    for (std::uint32_t polls = 1; !has_come(); ++polls) {
      // Only after one more poll is it certain that the peer sent nothing before it left.
      if (is_gone) fail(Failure::Cause::abandoned, peer);
      if (has_failed(world)) return false;
      if (polls % polls_per_check == 0) {
        is_gone = ptx::load_acquire(world.segments[peer].host->is_gone) != 0;
        if (const std::uint64_t failure = ptx::load_relaxed(world.own.host->failure); failure != 0) {
          ptx::expect_races();
          ptx::store_relaxed(world.own.control->failure, failure);
        } else if (polls == polls_per_check) {
          start = ptx::nanoseconds();
        } else if (ptx::nanoseconds() - start > world.timeout_nanoseconds) {
          fail(Failure::Cause::timeout, late_rank());
        }
      }
      ptx::pause(polls < 64 ? polls * 8 : 512);
    }
    return true;
  }

  [[nodiscard]] TILEWEFT_DEVICE bool until_reached(int peer, const std::uint64_t& word, std::uint64_t target) const {
    return until(peer, [&] { return reached(ptx::load_acquire(word), target); }, [&] { return peer; });
  }

  /// Fails the world on every rank. This rank is told last, so that its peers know before it can react.
  TILEWEFT_DEVICE void fail(Failure::Cause cause, int culprit) const {
    ptx::expect_races();
    if (has_failed(world)) return;
    const Failure failure{cause, operation, world.first_rank + world.rank, world.first_rank + culprit,
                          static_cast<std::uint32_t>(call)};
    TILEWEFT_NO_UNROLL
    for (int distance = 1; distance <= world.size; ++distance) {
      const Segment& segment = world.segments[(world.rank + distance) % world.size];
      ptx::store_relaxed(segment.host->failure, failure.pack());
      ptx::store_release(segment.control->failure, failure.pack());
    }
  }
};

}  // namespace tileweft::detail
