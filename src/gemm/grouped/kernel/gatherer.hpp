#pragma once

#include "gemm/grouped/params.hpp"
#include "kernels/tile/shared_tile.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"

namespace tileweft::detail::grouped {

/// One of `Warps` warps that gather a tile's rows with `cp.async`. The warps take runs of 32 rows in turn. A lane keeps
/// the address of one row of each run, so that the copies need no multiplication, and eight lanes copy a line.
///
/// The lines past the tile's last row keep what they had, which feeds only results that are never stored.
template <int Rows, int Warps = warps_per_warpgroup>
class RowGatherer {
 public:
  /// Warp-wide. It waits for rows that are still on their way.
  TILEWEFT_DEVICE RowGatherer(const RowSource& source, GroupRows rows, int warp)
      : first_(warp * warp_size),
        count_(rows.end - rows.begin),
        row_bytes_(static_cast<std::uint32_t>(2 * source.matrix.columns)) {
    TILEWEFT_UNROLL
    for (int run = 0; run < runs; ++run) {
      const int row = rows.begin + std::min(first_ + run * stride + ptx::lane_index(), count_ - 1);
      const std::int64_t index = source.indices == nullptr ? row : source.indices[row];
      addresses_[run] = std::bit_cast<std::uint64_t>(source.matrix.data + 2 * index * source.matrix.row_stride);
      while (source.arrived != nullptr && ptx::read_counter(source.arrived[index]) == 0) ptx::pause(64);
    }
    ptx::sync_warp();
  }

  /// Warp-wide: starts copying `Count` lines of each row, from its line `line` on, to `to[0]` and the tiles after it.
  template <int Count>
  TILEWEFT_DEVICE void copy(SwizzledLines<Rows>* to, int line) const {
    const int lane = ptx::lane_index() & (warp_size - 1);
    const std::uint32_t offset = std::uint32_t{line_bytes} * line + sizeof(Vector) * (lane % 8);
    std::array<int, Count> bytes{};
    TILEWEFT_UNROLL
    for (int i = 0; i < Count; ++i) {
      const std::uint32_t start = offset + i * line_bytes;
      bytes[i] = static_cast<int>(std::min<std::uint32_t>(std::max(row_bytes_, start) - start, sizeof(Vector)));
    }
    TILEWEFT_UNROLL
    for (int run = 0; run < runs; ++run) {
      const int first = first_ + run * stride;
      TILEWEFT_NO_UNROLL
      for (int eight = 0; eight < std::min(count_ - first, int{warp_size}); eight += 8) {
        TILEWEFT_UNROLL
        for (int four = 0; four < 8; four += 4) {
          const int row = four + lane / 8;
          const std::byte* const from = ptx::advance(address_of(run, eight + row), offset);
          const bool exists = first + eight + row < count_;
          TILEWEFT_UNROLL
          for (int i = 0; i < Count; ++i) {
            if (exists)
              ptx::copy_async_part(to[i].lines[first + eight + row][lane % 8 ^ row], from + i * line_bytes, bytes[i]);
          }
        }
      }
    }
  }

 private:
  static constexpr int stride = Warps * warp_size;
  static constexpr int runs = ceil_div(Rows, stride);

  [[nodiscard]] TILEWEFT_DEVICE const std::byte* address_of(int run, int lane) const {
    const auto words = std::bit_cast<std::array<int, 2>>(addresses_[run]);
    return std::bit_cast<const std::byte*>(std::array{ptx::broadcast(words[0], lane), ptx::broadcast(words[1], lane)});
  }

  std::array<std::uint64_t, runs> addresses_{};
  int first_;
  int count_;
  std::uint32_t row_bytes_;
};

}  // namespace tileweft::detail::grouped
