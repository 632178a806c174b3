#pragma once

#include <cstdint>

#include "tileweft/detail/ptx/modify.hpp"
#include "tileweft/detail/ptx/thread.hpp"
#include "tileweft/detail/waiter.hpp"

namespace tileweft::detail::comm {

/// Finds out whether all blocks of a grid are on the GPU together. If another library's kernel holds some SMs, as
/// NCCL's do under DDP, the last blocks start only when others exit. Until they have started, no block may wait for
/// their work, nor for a peer that needs their work.
///
/// Each block answers once in a call, by adding to `Control::roll_call`. A warp that tires of waiting for the others
/// marks the word, which it can do only while blocks are missing. So all warps agree on whether the grid was together.
class RollCall {
 public:
  enum class Result : std::uint8_t {
    together,   ///< Every block answered before any warp gave up.
    staggered,  ///< Every block has answered by now, but some may have exited. The last to answer always sees this.
    missing,    ///< Some block has not answered.
  };

  TILEWEFT_DEVICE explicit RollCall(const WorldHandle& world) : word_(world.own.control->roll_call) {}

  /// For one thread of each block, with acquire and release. Returns whether its block is the last.
  TILEWEFT_DEVICE bool answer() const {  // NOLINT(modernize-use-nodiscard)
    return ptx::increment_global(word_) % given_up + 1 == ptx::block_count();
  }

  /// Warp-wide, after this block's answer. It waits for some tens of microseconds at most.
  [[nodiscard]] TILEWEFT_DEVICE Result await() const {
    const int seen = ptx::broadcast(ptx::lane_index() == 0 ? poll() : 0, 0);
    if (seen == ptx::block_count()) return Result::together;
    return seen % given_up == ptx::block_count() ? Result::staggered : Result::missing;
  }

 private:
  static constexpr int given_up = 1 << 30;

  [[nodiscard]] TILEWEFT_DEVICE int poll() const {
    constexpr int most_polls = 64;
    int seen = ptx::read_counter(word_);
    TILEWEFT_NO_UNROLL
    for (int polls = 1; seen < ptx::block_count(); ++polls) {
      if (polls < most_polls) {
        ptx::pause(8 * polls);
      } else {
        ptx::modify<Change::compare_and_swap, Scope::gpu, std::uint32_t>(reinterpret_cast<std::uint32_t&>(word_),
                                                                         seen + given_up, seen);
      }
      seen = ptx::read_counter(word_);
    }
    return seen;
  }

  int& word_;
};

}  // namespace tileweft::detail::comm
