#pragma once

#include <array>
#include <bit>

#include "runtime/arithmetic.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/exchange.hpp"
#include "tileweft/detail/ptx/thread.hpp"

// Adding the pieces of a tile through the workspace. Every function is warp-wide, and deals with one warp's
// accumulator.

namespace tileweft::detail {

/// The places where the pieces of an accumulator wait, which has `Count` values for each lane. A place holds four
/// values of every lane, then the next four. A lane has up to `Loads` vectors in flight.
template <std::size_t Count, int Loads = 16>
class PartialSums {
 public:
  using Values = std::array<float, Count>;

  /// Piece i has place number `first + i * stride` in `workspace`.
  TILEWEFT_DEVICE PartialSums(Vector* workspace, int first, int stride = 0)
      : first_(workspace + (first * vectors * warp_size + ptx::lane_index())), stride_(stride * vectors * warp_size) {}

  TILEWEFT_DEVICE void store(const Values& values, int piece = 0) const {
    Vector* const to = first_ + piece * stride_;
    TILEWEFT_UNROLL
    for (int i = 0; i < vectors; ++i) {
      const std::array quad{values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
      ptx::post(to[i * warp_size], std::bit_cast<Vector>(quad));
    }
  }

  /// Adds the pieces from `begin` up to `end`, in order. Piece `begin` is read from the place of piece `first`.
  TILEWEFT_DEVICE void add_to(Values& values, int begin = 0, int end = 1, int first = 0) const {
    constexpr int terms = std::max(std::min(Loads, 8) / vectors, 1);
    TILEWEFT_NO_UNROLL
    for (int next = begin; next < end; next += terms) {
      TILEWEFT_UNROLL
      for (int done = 0; done < vectors; done += run) {
        std::array<Vector, std::size_t{terms} * run> loaded{};
        TILEWEFT_UNROLL
        for (int i = 0; i < terms * run; ++i) {
          const int piece = next + i / run;
          if (i < run || piece < end)
            loaded[i] = ptx::peek(first_[(piece == begin ? first : piece) * stride_ + (done + i % run) * warp_size]);
        }
        TILEWEFT_UNROLL
        for (int i = 0; i < 4 * terms * run; ++i)
          values[4 * done + i % (4 * run)] += std::bit_cast<float>(loaded[i / 4].words[i % 4]);
      }
    }
  }

  /// For `pieces` warps that each hold one piece of a sum. All but the last to come leave their pieces here, and get
  /// false. The last gets the sum in `values`, added in the order of the pieces. It waits only for warps that have
  /// come, and so are running. `counter` starts and ends at 0. Two pieces may share one place.
  TILEWEFT_DEVICE bool meet(Values& values, int piece, int pieces, int& counter) const {
    constexpr int one_stored = 1 << 16;  // The counter's low half counts the warps that have come.
    const bool leads = ptx::lane_index() == 0;
    const bool is_last = ptx::broadcast(leads ? ptx::increment_relaxed(counter) : 0, 0) % one_stored == pieces - 1;
    // The first two terms of a sum commute, so either of them may stay in registers.
    const bool keeps = is_last && piece < 2;
    if (!keeps) store(values, piece);
    ptx::sync_warp();
    if (!is_last) {
      if (leads) ptx::add_to_counter(counter, one_stored);
      ptx::sync_warp();
      return false;
    }
    // The vote shows the compiler that the warp does not diverge. Otherwise the next mainloop would be a tenth slower.
    while (!ptx::all_lanes(ptx::read_counter(counter) / one_stored == pieces - 1)) ptx::before_peeking_again();
    ptx::sync_warp();
    if (leads) counter = 0;
    ptx::sync_warp();
    if (!keeps) values = {};
    add_to(values, keeps ? 1 : 0, pieces, keeps ? 1 - piece : 0);
    return true;
  }

 private:
  static constexpr int vectors = Count / 4;
  /// The vectors of one piece that are loaded at once.
  static constexpr int run = [] {
    int divisor = Loads;
    while (vectors % divisor != 0) --divisor;
    return divisor;
  }();

  Vector* first_;
  int stride_;
};

}  // namespace tileweft::detail
