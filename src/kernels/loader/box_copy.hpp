#pragma once

#include <algorithm>
#include <optional>

#include "kernels/tile/shared_tile.hpp"
#include "runtime/driver/map_layouts.hpp"
#include "tileweft/detail/ptx/async_copy.hpp"

namespace tileweft::detail {

/// Stands in for TMA on older tiers: `Threads` threads copy a box together with `cp.async`. Eight threads take each
/// line, and each of them copies 16 bytes.
template <int Threads>
class BoxCopier {
 public:
  /// The distance between the lines that one thread copies.
  static constexpr int line_step = Threads / 8;

  // The mask shows the compiler that the index is small, so that a thread's addresses differ only by constants.
  TILEWEFT_DEVICE explicit BoxCopier(int thread) : thread_(thread & (Threads - 1)) {}

  [[nodiscard]] TILEWEFT_DEVICE int first_line() const { return thread_ / 8; }

  /// This thread's vector of a line that starts at element `start` of a row of `size` elements.
  struct Part {
    int offset;  ///< In bytes, from the start of the line.
    int bytes;   ///< How many of its bytes lie within the row.
  };
  template <int ElementBytes>
  [[nodiscard]] TILEWEFT_DEVICE Part part(int start, int size) const {
    constexpr int per_vector = sizeof(Vector) / ElementBytes;
    const int elements = std::min(std::max(size - start - thread_ % 8 * per_vector, 0), int{per_vector});
    return {thread_ % 8 * int{sizeof(Vector)}, elements * ElementBytes};
  }

  /// Starts filling this thread's vector of line `first_line() + line`.
  template <int Count>
  TILEWEFT_DEVICE void copy(SwizzledLines<Count>& to, int line, const std::byte* from, int bytes) const {
    ptx::copy_async_part((&to.lines[first_line()])[line][(thread_ ^ first_line() ^ line) % 8], from, bytes);
  }

  /// Starts filling `Lines` lines, from the line `first` on, with the box at `at`. Elements outside the tensor are
  /// zero-filled, as are its lines from `end` on, and the whole box if `is_wanted` is false.
  template <int Lines, int ElementBytes, int Count>
  TILEWEFT_DEVICE void load(SwizzledLines<Count>& to, int first, const TensorMap& map, Coordinates at,
                            bool is_wanted = true, std::optional<int> end = std::nullopt) const {
    static_assert(Lines % line_step == 0);
    const auto& layout = layout_in<TensorMapLayout>(map);
    const auto [offset, bytes] = part<ElementBytes>(at.inner, static_cast<int>(layout.sizes[0]));
    const int outer = at.outer + first_line();
    const int left = is_wanted ? end.value_or(static_cast<int>(layout.sizes[1])) - outer : 0;
    const std::byte* from = static_cast<const std::byte*>(layout.data) + at.batch * layout.stride_bytes[1] +
                            outer * layout.stride_bytes[0] + std::int64_t{at.inner} * ElementBytes + offset;
    TILEWEFT_UNROLL
    for (int line = 0; line < Lines; line += line_step, from += line_step * layout.stride_bytes[0])
      copy(to, first + line, from, line < left ? bytes : 0);
  }

 private:
  int thread_;
};

}  // namespace tileweft::detail
