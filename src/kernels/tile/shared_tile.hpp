#pragma once

#include <array>

#include "kernels/mainloop/params.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/opaque.hpp"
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
    const std::uint32_t low = start / 16 + (pitch * line_bytes / 16 << 16);
    // From its halves, each descriptor of a run would take two or three instructions rather than one.
    return ptx::as_one_word(swizzle_128 << 62U | next_8_lines / 16 << 32U | low) + bytes / 16;
  }
};

/// `Rows` rows of an operand, 64 elements of K deep. If it is K-major, a line is one row. If it is MN-major, each group
/// of 64 rows takes 64 lines, one for each k. Either way, the group of 64 rows that starts at row r starts at line r.
template <int Rows, Major Order>
struct OperandTile {
  static constexpr int depth = line_bytes / 2;
  static constexpr int multiply_depth = 16;

  SwizzledLines<Rows> storage;

  /// The `wgmma` descriptor of the rows from `first` on, and the `slice`th 16 elements of K.
  [[nodiscard]] TILEWEFT_DEVICE std::uint64_t descriptor(int first, int slice) const {
    return storage.descriptor(first, slice * multiply_depth * (Order == Major::k ? 2 : line_bytes), depth);
  }
};

/// What a GEMM kernel is compiled for: a tier, the operands' type, and a `TileForm`. Every part of the kernel takes it.
/// A `Type` of f32 is multiplied as TF32.
template <Tier T, DType Type, int Rows, int Columns, Major A = Major::k, Major B = Major::k>
struct TileShape {
  static_assert(size_of(Type) == 2 || (A == Major::k && B == Major::k), "tensor cores transpose only 16-bit types");

  static constexpr Capabilities gpu = capabilities_of(T);
  static constexpr DType type = Type;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr Major a_major = A;
  static constexpr Major b_major = B;
  /// Elements of K in a *step*, which is what one stage holds. A step has four *slices* of 32 bytes.
  static constexpr int depth = line_bytes / size_of(Type);
  static constexpr int slices = 4;
  static constexpr int consumer_warps = Rows / Hopper::warp_rows;

  struct Stage {
    OperandTile<Rows, A> a;
    OperandTile<Columns, B> b;
  };
};

}  // namespace tileweft::detail
