#pragma once

#include "moe/gemv_params.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::moe {

/// Neighbouring warps of a block of `Warps`, which share the steps of a sum.
template <int Warps>
class Team {
 public:
  using Sums = std::array<float, 2>;
  using Shared = std::array<Sums, std::size_t{Warps} * warp_size>;

  /// Warp-wide.
  TILEWEFT_DEVICE Team(const TeamShape& shape, Shared& shared)
      : shape_(shape), shared_(shared), warp_(ptx::broadcast(ptx::thread_index() / warp_size, 0)) {}

  [[nodiscard]] TILEWEFT_DEVICE bool leads() const { return member() == 0; }
  [[nodiscard]] TILEWEFT_DEVICE int first_step() const { return member() * shape_.share; }
  [[nodiscard]] TILEWEFT_DEVICE int end_step() const { return std::min(first_step() + shape_.share, shape_.steps); }

  /// Block-wide: the grid's teams take `count` items in turn. `sum(item)` gives this lane's terms, and a team's first
  /// warp calls `finish(item, sums)` with the sums of that lane of every member.
  TILEWEFT_DEVICE void for_each_item(int count, const auto& sum, const auto& finish) const {
    const int teams = Warps >> shape_.log_warps;
    TILEWEFT_NO_UNROLL
    for (int first = ptx::block_index() * teams; first < count; first += ptx::block_count() * teams) {
      const int item = first + (warp_ >> shape_.log_warps);
      Sums sums = item < count ? sum(item) : Sums{};
      if (shape_.log_warps > 0) {
        shared_[ptx::thread_index()] = sums;
        ptx::sync_block();
        for (int other = 1; leads() && other < 1 << shape_.log_warps; ++other) {
          const Sums& terms = shared_[ptx::thread_index() + other * warp_size];
          sums = {sums[0] + terms[0], sums[1] + terms[1]};
        }
        ptx::sync_block();
      }
      if (leads() && item < count) finish(item, sums);
    }
  }

 private:
  [[nodiscard]] TILEWEFT_DEVICE int member() const { return warp_ & ((1 << shape_.log_warps) - 1); }

  const TeamShape& shape_;
  Shared& shared_;
  int warp_;
};

}  // namespace tileweft::detail::moe
