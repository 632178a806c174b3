#pragma once

#include <array>
#include <cstdint>

#include "runtime/matrix.hpp"
#include "tileweft/detail/ptx/kernel.hpp"

// Moving 16 bytes of elements between a thread's registers and global memory, at any address and with any stride.

namespace tileweft::detail {

inline constexpr int vector_bytes = sizeof(Vector);

/// The elements of a row or a column, from `first` on. If `count` is 0 or less, there are none.
struct Run {
  std::byte* first;
  int count;

  /// How many bytes `first` lies past a multiple of 16.
  [[nodiscard]] TILEWEFT_DEVICE int misalignment() const {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(first) % vector_bytes);
  }
};

/// As `matrix.at`, for a kernel that is compiled for one size of element.
template <class Element>
TILEWEFT_DEVICE std::byte* element_of(const Matrix& matrix, std::int64_t batch, int row, int column) {
  constexpr int size = sizeof(Element);
  return matrix.data + (batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride) * size;
}

/// The 16 bytes that start `bytes` into `low` and go on into `high`. Registers cannot be indexed, so the words move in
/// steps of two and one.
TILEWEFT_DEVICE Vector shifted(const Vector& low, const Vector& high, int bytes) {
  std::array<std::uint32_t, 8> words{low.words[0],  low.words[1],  low.words[2],  low.words[3],
                                     high.words[0], high.words[1], high.words[2], high.words[3]};
  TILEWEFT_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = (bytes & 8) != 0 ? words[i + 2] : words[i];
  TILEWEFT_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = (bytes & 4) != 0 ? words[i + 1] : words[i];
  Vector result{};
  TILEWEFT_UNROLL
  for (int i = 0; i < 4; ++i)
    result.words[i] = static_cast<std::uint32_t>((std::uint64_t{words[i + 1]} << 32U | words[i]) >> (bytes & 3) * 8);
  return result;
}

/// Loads the first vector of a run, one element at a time. The elements lie `step` bytes apart.
template <class Element>
TILEWEFT_DEVICE Vector load_elements(const Run& run, std::int64_t step) {
  constexpr int size = sizeof(Element);
  Vector vector{};
  const std::byte* from = run.first;
  TILEWEFT_UNROLL
  for (int i = 0; i < vector_bytes / size; ++i, from += step) {
    const std::uint32_t element = i < run.count ? *reinterpret_cast<const Element*>(from) : 0;
    vector.words[i * size / 4] |= std::uint32_t{element} << (i * size % 4 * 8);
  }
  return vector;
}

/// Loads `Repeats` vectors of each run, `Spacing` elements apart, all in flight together. They come as [run][repeat]. A
/// vector that has no element of its run is zero, and one that has only some may hold anything after them.
///
/// A contiguous vector is cut from the one or two aligned vectors that hold it. A neighbouring lane loads one of those
/// too, which L1 merges. `limit` is the matrix's `vector_limit`.
template <class Element, int Repeats = 1, int Spacing = 0, std::size_t Count>
TILEWEFT_DEVICE std::array<Vector, Count * Repeats> load_vectors(const std::array<Run, Count>& runs, std::int64_t step,
                                                                 std::uintptr_t limit) {
  constexpr int size = sizeof(Element);
  bool takes_vectors = true;
  int any_misalignment = 0;
  TILEWEFT_UNROLL
  for (std::size_t i = 0; i < Count; ++i) {
    takes_vectors &= reinterpret_cast<std::uintptr_t>(runs[i].first) + (Repeats - 1) * Spacing * size < limit;
    any_misalignment |= runs[i].misalignment();
  }
  const auto for_each_vector = [&](const auto& action) {
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < Count * Repeats; ++i)
      action(i, runs[i / Repeats], static_cast<int>(i % Repeats) * Spacing);
  };
  std::array<Vector, Count * Repeats> low{};
  if (!takes_vectors) {
    for_each_vector([&](std::size_t i, const Run& run, int start) {
      low[i] = load_elements<Element>({run.first + start * step, run.count - start}, step);
    });
    return low;
  }
  const auto aligned = [](const Run& run, int start) {
    return reinterpret_cast<const Vector*>(run.first - run.misalignment() + start * size);
  };
  for_each_vector([&](std::size_t i, const Run& run, int start) {
    if (run.count > start) low[i] = aligned(run, start)[0];
  });
  if (any_misalignment == 0) return low;
  std::array<Vector, Count * Repeats> high{};
  for_each_vector([&](std::size_t i, const Run& run, int start) {
    const int past_low = run.misalignment() == 0 ? 0 : run.count - (vector_bytes - run.misalignment()) / size;
    if (past_low > start) high[i] = aligned(run, start)[1];
  });
  for_each_vector([&](std::size_t i, const Run& run, int) { low[i] = shifted(low[i], high[i], run.misalignment()); });
  return low;
}

/// Stores the first vector of a run, whose elements lie `step` bytes apart. A whole, aligned one takes one instruction.
template <class Element>
TILEWEFT_DEVICE void store_vector(const Run& run, std::int64_t step, const Vector& vector) {
  constexpr int size = sizeof(Element);
  if (run.count <= 0) return;
  if (step == size && run.count >= vector_bytes / size && run.misalignment() == 0) {
    *reinterpret_cast<Vector*>(run.first) = vector;
    return;
  }
  std::byte* to = run.first;
  TILEWEFT_UNROLL
  for (int i = 0; i < vector_bytes / size; ++i, to += step) {
    if (i < run.count)
      *reinterpret_cast<Element*>(to) = static_cast<Element>(vector.words[i * size / 4] >> (i * size % 4 * 8));
  }
}

/// The `index`th element of each of as many vectors as a vector has elements: a row of their transpose.
template <class Element>
TILEWEFT_DEVICE Vector elements_at(const std::array<Vector, vector_bytes / sizeof(Element)>& vectors, int index) {
  constexpr int size = sizeof(Element);
  Vector result{};
  TILEWEFT_UNROLL
  for (int i = 0; i < vector_bytes / size; ++i) {
    const auto element = static_cast<Element>(vectors[i].words[index * size / 4] >> (index * size % 4 * 8));
    result.words[i * size / 4] |= element << (i * size % 4 * 8);
  }
  return result;
}

}  // namespace tileweft::detail
