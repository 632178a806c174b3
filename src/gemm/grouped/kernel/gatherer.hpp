#pragma once

#include "gemm/grouped/params.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/opaque.hpp"

namespace tileweft::detail::grouped {

/// A thread of `Warps` warps that gather a tile's rows with `cp.async`. Eight lanes copy a line, and each keeps the
/// indices of its own rows. Shuffles would save those registers, but they queue behind `wgmma`'s reads of shared
/// memory.
///
/// The lines past the tile's last row keep what they had, which feeds only results that are never stored.
template <int Rows, int Warps = warps_per_warpgroup>
class RowGatherer {
 public:
  /// It waits for rows that are still on their way.
  TILEWEFT_DEVICE RowGatherer(const RowSource& source, GroupRows rows, int warp)
      : source_(source),
        thread_((warp * warp_size + ptx::lane_index()) & (Warps * warp_size - 1)),
        place_(ptx::opaque(thread_ ^ thread_ / 8 % 8)),
        left_(rows.end - rows.begin - thread_ / 8) {
    TILEWEFT_UNROLL
    for (int i = 0; i < count; ++i) {
      const int row = rows.begin + thread_ / 8 + i * stride;
      indices_[i] = source.indices == nullptr || i * stride >= left_ ? row : source.indices[row];
    }
    if (source.arrived == nullptr) return;
    TILEWEFT_UNROLL
    for (int i = 0; i < count; ++i) {
      while (i * stride < left_ && ptx::read_counter(source.arrived[indices_[i]]) == 0) ptx::pause(64);
    }
  }

  /// Starts copying `Lines` lines of each row, from its line `line` on, to `to[0]` and the tiles after it.
  template <int Lines>
  TILEWEFT_DEVICE void copy(SwizzledLines<Rows>* to, int line) const {
    const Matrix& matrix = source_.matrix;
    const auto row_bytes = static_cast<std::uint32_t>(2 * matrix.row_stride);
    // It stops the compiler from keeping each row's address, which takes twice the registers.
    const std::uint32_t zero = static_cast<std::uint32_t>(line) >> 30U;
    const auto row_size = static_cast<int>(2 * matrix.columns);
    const int own = line * line_bytes + thread_ % 8 * int{sizeof(Vector)};
    const std::byte* const first = ptx::advance(matrix.data, own);
    Vector* const place = to->lines[0].data() + place_;
    const auto for_each_vector = [&](const auto& action) {
      TILEWEFT_UNROLL
      for (int i = 0; i < count; ++i) {
        const std::byte* const from = first + std::uint64_t{indices_[i] + zero} * row_bytes;
        TILEWEFT_UNROLL
        for (int part = 0; part < Lines; ++part) {
          if (i * stride < left_) action(place[(part * Rows + i * stride) * 8], from + part * line_bytes, part);
        }
      }
    };
    if ((line + Lines) * line_bytes <= row_size)
      return for_each_vector(
          [](Vector& vector, const std::byte* from, int /*part*/) { ptx::copy_async(vector, from, true); });
    for_each_vector([&](Vector& vector, const std::byte* from, int part) {
      ptx::copy_async_part(vector, from,
                           std::min(std::max(row_size - own - part * line_bytes, 0), int{sizeof(Vector)}));
    });
  }

 private:
  static_assert(sizeof(SwizzledLines<Rows>) == Rows * line_bytes);
  static constexpr int stride = Warps * warp_size / 8;
  static constexpr int count = ceil_div(Rows, stride);

  const RowSource& source_;
  int thread_;
  int place_;  ///< Of this thread's first vector in a tile.
  int left_;   ///< The tile's rows from this thread's first on.
  std::array<std::uint32_t, count> indices_{};
};

}  // namespace tileweft::detail::grouped
