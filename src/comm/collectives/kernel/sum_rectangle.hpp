#pragma once

#include <bit>

#include "comm/collectives/sum.hpp"
#include "kernels/tile/elements.hpp"
#include "kernels/tile/lane_pointer.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::comm {

/// The vector loads that a lane has in flight. With few warps, latency limits the bandwidth.
class Loads {
 public:
  static constexpr int depth = 8;

  /// Warp-wide: issues `count` loads, at most `depth`. Load i reads at this lane's `offset` from the `place` that lane
  /// `first_lane + i` passed.
  TILEWEFT_DEVICE Loads(const std::byte* place, std::int64_t offset, int count, int first_lane = 0) {
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) {
      const std::byte* const from = warp::pointer_of_lane(place, first_lane + i);
      if (i < count) vectors_[i] = *reinterpret_cast<const Vector*>(from + offset);
    }
  }

  TILEWEFT_DEVICE const Vector& operator[](int i) const { return vectors_[i]; }

  /// Adds the first eight elements to `sums`, and drops them.
  TILEWEFT_DEVICE void pop_into(Octet& sums, DType dtype) {
    with_type(dtype, [&]<DType Type>() {
      constexpr int count = size_of(Type) / 2;
      constexpr int each = 8 / count;
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float term = std::bit_cast<Packed<Type, each>>(vectors_[i / each])[i % each];
        sums[i] = Type == DType::f32 && dtype == DType::i32 ? add_as_integers(sums[i], term) : sums[i] + term;
      }
      // Registers cannot be indexed at run time, so the remaining vectors move to the front.
      TILEWEFT_UNROLL
      for (int i = 0; i + count < depth; ++i) vectors_[i] = vectors_[i + count];
    });
  }

 private:
  std::array<Vector, depth> vectors_{};
};

/// Warp-wide: sums a rectangle of `terms` padded matrices, in order, or gives NaN if there are none. Matrix i has
/// `layout`, and starts at `start(i)`. It calls `take(sums, row, column)` for each eight adjacent elements of a row.
template <class Start, class Take>
TILEWEFT_DEVICE void sum_rectangle(const Matrix& layout, const Rectangle& area, bool lanes_go_down, int terms,
                                   const Start& start, const Take& take) {
  // In one pass the warp covers 1 x 256 elements, or 4 x 64, which suits a column-major output and still reads whole
  // cache lines over a link.
  const int down = lanes_go_down ? 2 : 0;
  const int lane_row = ptx::lane_index() & ((1 << down) - 1);
  // A step reads one term of one pass, in one load or for 32-bit types two. Several steps are in flight together.
  const int wide = size_of(layout.dtype) / 4;
  const int period = std::max(terms, 1);
  const auto steps_from = [&](int row) { return ((area.rows - row + (1 << down) - 1) >> down) * period; };
  // Adding to -0 changes no value, not even a zero's sign.
  const float zero = layout.dtype == DType::i32 ? 0.0F : -0.0F;
  TILEWEFT_NO_UNROLL
  for (int left = area.column; left < area.column + area.columns; left += 8 * warp_size >> down) {
    const int column = left + 8 * (ptx::lane_index() >> down);
    const int own_steps = column < area.column + area.columns ? steps_from(lane_row) : 0;
    const std::int64_t offset = layout.at(area.batch, area.row + lane_row, column) - layout.data;
    Octet sums{};
    int term = 0;
    int row = area.row + lane_row;
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < steps_from(0); first += Loads::depth >> wide) {
      // A lone warp is slow at arithmetic, so each load's address is computed by a different lane.
      const unsigned ahead = first + ((ptx::lane_index() & (Loads::depth - 1)) >> wide);
      const std::int64_t past =
          (ahead / period * layout.row_stride << (down + 1 + wide)) + (ptx::lane_index() & wide) * 16;
      const int steps = std::min(own_steps - first, Loads::depth >> wide);
      Loads loads(start(static_cast<int>(ahead % period)) + past, offset, terms > 0 ? steps * (1 << wide) : 0);
      TILEWEFT_NO_UNROLL
      for (int step = 0; step < steps; ++step) {
        if (term == 0) sums.fill(terms > 0 ? zero : float{not_a_number});
        loads.pop_into(sums, layout.dtype);
        if (++term < period) continue;
        take(sums, row, ptx::opaque(column));
        term = 0;
        row += 1 << down;
      }
      ptx::sync_warp();
    }
  }
}

/// An output that takes the sums without addends, in the type of their terms.
struct PlainOutput {
  std::byte* corner;
  std::int64_t pitch;
  bool also_replaces_term;  ///< Whether the sums are also stored at `layout`.
};

/// `sum_rectangle` in a third of the instructions, for 16-bit terms of up to 256 columns that make whole vectors.
template <DType Type, class Start>
TILEWEFT_DEVICE void sum_plainly(const Matrix& layout, const Rectangle& area, int terms, const Start& start,
                                 const PlainOutput& output) {
  const int lane = ptx::lane_index();
  const std::int64_t pitch = layout.row_stride * size_of(Type);
  std::byte* in_layout = layout.at(area.batch, area.row, area.column + 8 * lane);
  const std::int64_t offset = in_layout - layout.data;
  std::byte* to = output.corner + lane * sizeof(Vector);
  Octet sums;
  sums.fill(-0.0F);
  int term = 0;
  const std::byte* place = nullptr;
  TILEWEFT_NO_UNROLL
  for (int first = 0; first < area.rows * terms; first += Loads::depth) {
    if (const unsigned ahead = first + lane; first % warp_size == 0)
      place = start(static_cast<int>(ahead % terms)) + ahead / terms * pitch;
    const int steps = 8 * lane < area.columns ? area.rows * terms - first : 0;
    const Loads loads(place, offset, steps, first % warp_size);
    TILEWEFT_UNROLL
    for (int step = 0; step < Loads::depth; ++step) {
      TILEWEFT_UNROLL
      for (int i = 0; i < 8; ++i) sums[i] += std::bit_cast<Packed<Type, 8>>(loads[step])[i];
      if (++term < terms) continue;
      if (step < steps) Packed<Type, 8>::store(to, sums.data());
      if (step < steps && output.also_replaces_term) Packed<Type, 8>::store(in_layout, sums.data());
      sums.fill(-0.0F);
      term = 0;
      to = ptx::advance(to, output.pitch);
      in_layout = ptx::advance(in_layout, pitch);
    }
  }
  ptx::sync_warp();
}

}  // namespace tileweft::detail::comm
