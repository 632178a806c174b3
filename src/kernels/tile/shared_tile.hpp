#pragma once

#include <array>

#include "kernels/mainloop/params.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/thread.hpp"
#include "tileweft/detail/ptx/tma.hpp"

// Tiles in shared memory, in the 128-byte swizzled layout that both TMA and `wgmma` understand.

namespace tileweft::detail {

/// Lines of eight 16-byte vectors. Line i keeps its vector j at position j ^ (i % 8), which spreads a column over all
/// banks. Only TMA and `wgmma` need the full default alignment.
template <int Count, int Alignment = 8 * line_bytes>
struct alignas(Alignment) SwizzledLines {
  static constexpr int vectors_per_line = line_bytes / sizeof(Vector);

  std::array<std::array<Vector, vectors_per_line>, Count> lines;

  TILEWEFT_DEVICE Vector& vector(int line, int index) { return lines[line][index ^ (line % 8)]; }

  template <class Element>
  TILEWEFT_DEVICE Element& element(int line, int index) {
    constexpr int per_vector = sizeof(Vector) / sizeof(Element);
    return reinterpret_cast<Element*>(&vector(line, index / per_vector))[index % per_vector];
  }

  /// The `wgmma` descriptor of the operand that starts `bytes` after line `first`. If the operand is MN-major, each
  /// group of 64 rows starts `pitch` lines after the previous group.
  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t descriptor(int first, int bytes, int pitch) const {
    constexpr std::uint64_t swizzle_128 = 1;
    constexpr std::uint64_t next_8_lines = 8 * line_bytes;
    // In a cluster, the bits above these 18 name the block.
    const std::uint32_t start = ptx::shared_address(&lines[first]) & 0x3FFFFU;
    return swizzle_128 << 62U | next_8_lines / 16 << 32U |
           (start / 16 + static_cast<std::uint32_t>((pitch * line_bytes / 16 << 16) + bytes / 16));
  }
};

/// The kind of TMA load. `once` adds an evict-first hint for L2.
enum class Request : std::uint8_t { plain, once, multicast };

/// The blocks of a cluster that need the same tile of an operand. Each loads a part of it, and multicasts that part.
struct Sharing {
  int halvings;  ///< log2 of the number of blocks, which is 1, 2 or 4.
  int own;       ///< This block's index among them.
  std::uint16_t mask;

  /// The `blocks` blocks lie `stride` apart in the cluster.
  TILEWEFT_DEVICE static Sharing of(int blocks, int own, int stride) {
    const unsigned two = 1U | 1U << stride;
    const unsigned bits = blocks == 4 ? two | two << (2 * stride) : two;
    return {blocks >> 1, own, static_cast<std::uint16_t>(bits << (ptx::block_in_cluster() - own * stride))};
  }

  /// Calls `action.operator()<Request>()`, so that the branch stays outside its loop.
  template <class Action>
  TILEWEFT_DEVICE void with_request(const OperandParams& operand, const Action& action) const {
    if (halvings > 0) {
      action.template operator()<Request::multicast>();
    } else if (operand.read_once) {
      action.template operator()<Request::once>();
    } else {
      action.template operator()<Request::plain>();
    }
  }
};

/// `Rows` rows of an operand, 64 elements of K deep. If it is K-major, a line is one row. If it is MN-major, each group
/// of 64 rows takes 64 lines, one for each k. Either way, the group of 64 rows that starts at row r starts at line r.
template <int Rows, Major Order>
struct OperandTile {
  static constexpr int depth = line_bytes / 2;
  static constexpr int multiply_depth = 16;

  SwizzledLines<Rows> storage;

  /// Starts loading this block's part of the first `rows` rows, of the tile whose corner is (`row`, `k`). For a K-major
  /// tile, that part is one box of whole rows. For an MN-major tile, it is some of the lines of each group of 64 rows.
  template <Request Kind>
  TILEWEFT_DEVICE void load(const OperandParams& from, const Sharing& sharing, int batch, int row, int rows, int k,
                            Mbarrier& full) {
    const auto load_box = [&](int line, int inner, int outer) {
      const Coordinates at{inner, outer, batch * from.batch_step};
      if (Kind == Request::once) return ptx::tma_load_once(&storage.lines[line], from.map, at, full);
      if (Kind == Request::plain) return ptx::tma_load(&storage.lines[line], from.map, at, full);
      ptx::tma_load_multicast(&storage.lines[line], from.map, at, full, sharing.mask);
    };
    const int first = sharing.own * ((Order == Major::k ? from.loaded_rows : depth) >> sharing.halvings);
    if constexpr (Order == Major::k) {
      if (Rows < wide_cluster_side || first < rows) load_box(first, k, row + first);
    } else {
      TILEWEFT_UNROLL
      for (int group = 0; group < Rows; group += depth) {
        if (group < rows) load_box(group + first, row + group, k + first);
      }
    }
  }

  /// The `wgmma` descriptor of the rows from `first` on, and the `slice`th 16 elements of K.
  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t descriptor(int first, int slice) const {
    return storage.descriptor(first, slice * multiply_depth * (Order == Major::k ? 2 : line_bytes), depth);
  }
};

}  // namespace tileweft::detail
