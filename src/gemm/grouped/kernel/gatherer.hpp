#pragma once

#include "gemm/grouped/params.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail::grouped {

/// A thread of `Warps` warps that gather a tile's rows with `cp.async`, `Lines` lines in each step. Eight lanes copy a
/// line. A thread keeps an address for each of its rows, in registers of its own: a copy holds its registers for about
/// a hundred cycles, so addresses that are worked out one by one would take longer than the multiplication.
///
/// The lines past the tile's last row keep what they had, which feeds only results that are never stored.
template <int Rows, int Lines = 1, int Warps = warps_per_warpgroup>
class RowGatherer {
 public:
  /// Warp-wide. It waits for rows that are still on their way.
  TILEWEFT_DEVICE RowGatherer(const RowSource& source, GroupRows rows, int warp) : source_(source) {
    const int thread = (warp * warp_size + ptx::lane_index()) & (Warps * warp_size - 1);
    place_ = ptx::opaque(thread ^ thread / 8 % 8);
    left_ = rows.end - rows.begin - thread / 8;
    TILEWEFT_NO_UNROLL
    for (int first = rows.begin; source.arrived != nullptr && first < rows.end; first += stride) {
      const int& arrived = source.arrived[source.indices[std::min(first + thread / 8, rows.end - 1)]];
      while (!ptx::all_lanes(ptx::read_counter(arrived) != 0)) ptx::pause(64);
    }
    std::array<int, count> indices{};
    TILEWEFT_UNROLL
    for (int i = 0; i < count; ++i) {
      const int row = rows.begin + thread / 8 + i * stride;
      if (i * stride < left_) indices[i] = source.indices == nullptr ? row : source.indices[row];
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < count; ++i) {
      const auto row_bytes = static_cast<std::uint32_t>(2 * source.matrix.row_stride);
      next_[i] = source.matrix.data + own_offset() + std::uint64_t{row_bytes} * static_cast<std::uint32_t>(indices[i]);
    }
  }

  /// Starts copying the rows' next lines to `to[0]` and the tiles after it. `step` must count the calls.
  TILEWEFT_DEVICE void copy(SwizzledLines<Rows>* to, int step) {
    Vector* const place = to->lines[0].data() + place_;
    const auto for_each_vector = [&](const auto& action) {
      TILEWEFT_UNROLL
      for (int i = 0; i < count; ++i) {
        TILEWEFT_UNROLL
        for (int part = 0; part < Lines; ++part)
          action(place[(part * Rows + i * stride) * 8], next_[i] + part * line_bytes, i * stride < left_, part);
      }
    };
    const int bytes = static_cast<int>(2 * source_.matrix.columns) - step * step_bytes;
    if (bytes >= step_bytes) [[likely]] {
      for_each_vector([](Vector& vector, const std::byte* from, bool is_wanted, int /*part*/) {
        ptx::copy_async_if(vector, from, is_wanted);
      });
      TILEWEFT_UNROLL
      for (const std::byte*& from : next_) from += step_bytes;
      return;
    }
    for_each_vector([&](Vector& vector, const std::byte* from, bool is_wanted, int part) {
      const int own = std::min(std::max(bytes - own_offset() - part * line_bytes, 0), int{sizeof(Vector)});
      if (is_wanted) ptx::copy_async_part(vector, from, own);
    });
  }

  /// Returns to the rows' start, after so many steps.
  TILEWEFT_DEVICE void rewind(int steps) {
    const int bytes = std::min(steps, static_cast<int>(2 * source_.matrix.columns) / step_bytes) * step_bytes;
    TILEWEFT_UNROLL
    for (const std::byte*& from : next_) from -= bytes;
  }

 private:
  static_assert(sizeof(SwizzledLines<Rows>) == Rows * line_bytes);
  static constexpr int step_bytes = Lines * line_bytes;
  static constexpr int stride = Warps * warp_size / 8;
  static constexpr int count = ceil_div(Rows, stride);

  TILEWEFT_DEVICE static int own_offset() { return ptx::lane_index() % 8 * int{sizeof(Vector)}; }

  const RowSource& source_;
  int place_ = 0;  ///< Of this thread's first vector in a tile.
  int left_ = 0;   ///< The tile's rows from this thread's first on.
  std::array<const std::byte*, count> next_{};
};

}  // namespace tileweft::detail::grouped
