#pragma once

#include <array>
#include <bit>

#include "runtime/arithmetic.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail {

/// Split-K within a cluster. Each of a tile's accumulators (one for each of `Warps` consumer warps) is owned by one of
/// the splits. The other splits send their partial sums to the owner's shared memory, where the matching warp adds them
/// in a fixed order. Every method is warp-wide.
template <int Warps>
class ClusterSum {
 public:
  /// `inbox` has room for `accumulators_received`. `received` is this warp's barrier, and expects one arrival. The
  /// splits of a tile lie `stride` blocks apart.
  TILEWEFT_DEVICE ClusterSum(const Divisor& splits, int split, int stride, int warp, Vector* inbox, Mbarrier& received)
      : splits_(splits), received_(received), inbox_(inbox), split_(split), stride_(stride), warp_(warp) {}

  [[nodiscard]] TILEWEFT_DEVICE bool owns() const { return owner() == split_; }

  template <std::size_t Count>
  TILEWEFT_DEVICE void send(const std::array<float, Count>& values) const {
    Vector* const to = place_of<Count>(split_ < owner() ? split_ : split_ - 1);
    const int block = ptx::block_in_cluster() + (owner() - split_) * stride_;
    TILEWEFT_UNROLL
    for (int i = 0; i < int{Count} / 4; ++i) {
      const Quad quad{values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
      ptx::store_in_block(to[i * warp_size], std::bit_cast<Vector>(quad), received_, block);
    }
  }

  template <std::size_t Count>
  TILEWEFT_DEVICE void receive(std::array<float, Count>& values) const {
    const int terms = splits_.value() - 1;
    if (ptx::elect_one()) ptx::arrive_expecting(received_, terms * warp_size * sizeof values);
    ptx::sync_warp();
    const Vector* from = place_of<Count>(0);
    ptx::wait(received_, 0);
    TILEWEFT_NO_UNROLL
    for (int term = 0; term < terms; ++term) {
      TILEWEFT_UNROLL
      for (int i = 0; i < int{Count} / 4; ++i, from += warp_size) {
        const auto quad = std::bit_cast<Quad>(Vector(*from));
        TILEWEFT_UNROLL
        for (int j = 0; j < 4; ++j) values[4 * i + j] += quad[j];
      }
    }
  }

 private:
  using Quad = std::array<float, 4>;

  [[nodiscard]] TILEWEFT_DEVICE int owner() const { return warp_ * splits_.value() / Warps; }

  /// This lane's first vector in the inbox, for partial sum number `term` of this warp's accumulator.
  template <int Count>
  [[nodiscard]] TILEWEFT_DEVICE Vector* place_of(int term) const {
    const int accumulator = splits_.divide(warp_ * splits_.value() % Warps);  // Its index among its owner's.
    return inbox_ + (accumulator * (splits_.value() - 1) + term) * (Count / 4) * warp_size + ptx::lane_index();
  }

  const Divisor& splits_;
  Mbarrier& received_;
  Vector* inbox_;
  int split_;
  int stride_;
  int warp_;
};

}  // namespace tileweft::detail
