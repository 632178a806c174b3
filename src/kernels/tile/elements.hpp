#pragma once

#include <array>
#include <limits>
#include <type_traits>

#include "runtime/epilogue_math.hpp"
#include "tileweft/detail/ptx/convert.hpp"

// Reading and writing elements whose type is known only at run time.

namespace tileweft::detail {

inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// `Count` neighbouring elements, which one instruction moves (two, if they are eight floats).
template <DType Type, int Count>
struct alignas(std::min(Count* size_of(Type), 16)) Packed {
  static constexpr Half half = Type == DType::f16 ? Half::f16 : Half::bf16;
  using Word =
      std::conditional_t<Type == DType::f32, float, std::conditional_t<Count == 1, std::uint16_t, std::uint32_t>>;

  std::array<Word, Type == DType::f32 ? Count : (Count + 1) / 2> words;

  TILEWEFT_DEVICE static Packed load(const std::byte* from) { return *reinterpret_cast<const Packed*>(from); }

  /// Rounds `values` and stores them.
  TILEWEFT_DEVICE static void store(std::byte* to, const float* values) {
    Packed packed;
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < packed.words.size(); ++i) {
      if constexpr (Type == DType::f32) {
        packed.words[i] = values[i];
      } else {
        packed.words[i] = static_cast<Word>(ptx::pack<half>(values[2 * i], values[Count == 1 ? 0 : 2 * i + 1]));
      }
    }
    *reinterpret_cast<Packed*>(to) = packed;
  }

  TILEWEFT_DEVICE float operator[](int i) const {
    if constexpr (Type == DType::f32) {
      return words[i];
    } else {
      return ptx::widen<half>(static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16)));
    }
  }
};

/// Calls `action.operator()<Type>()` with the type as a constant, so that the branch stays outside its loops. An i32 is
/// treated as an f32.
template <class Action>
TILEWEFT_DEVICE void with_type(DType dtype, const Action& action) {
  if (dtype == DType::bf16) {
    action.template operator()<DType::bf16>();
  } else if (dtype == DType::f16) {
    action.template operator()<DType::f16>();
  } else {
    action.template operator()<DType::f32>();
  }
}

/// Eight consecutive elements of a row, starting at a multiple of eight.
using Octet = std::array<float, 8>;

/// Adds to `sums` the `Count` elements at each of `place(0)` to `place(count - 1)`, in that order, with `Depth` loads
/// in flight.
template <DType Type, int Depth, std::size_t Count, class Place>
TILEWEFT_DEVICE void add_in_order(std::array<float, Count>& sums, int count, const Place& place) {
  TILEWEFT_NO_UNROLL
  for (int first = 0; first < count; first += Depth) {
    std::array<Packed<Type, Count>, Depth> terms{};
    TILEWEFT_UNROLL
    for (int i = 0; i < Depth; ++i) {
      if (first + i < count) terms[i] = Packed<Type, Count>::load(place(first + i));
    }
    TILEWEFT_UNROLL
    for (int i = 0; i < Depth; ++i) {
      if (first + i >= count) break;
      TILEWEFT_UNROLL
      for (std::size_t j = 0; j < Count; ++j) sums[j] += terms[i][j];
    }
  }
}

/// Adds the output's addends to `Count` consecutive elements of a row. `column` must be a multiple of `Count`.
template <std::size_t Count>
TILEWEFT_DEVICE void add_addends(std::array<float, Count>& values, const Output& output, int batch, int row,
                                 int column) {
  constexpr int all = Count;
  const int count = static_cast<int>(output.matrix.columns) - column;
  apply_epilogue(values, 1, output, [&](const Addend& addend, const auto& add) {
    const std::byte* from = addend.matrix.at(batch, row, column);
    with_type(addend.matrix.dtype, [&]<DType Type>() {
      if (addend.aligned && count >= all) {
        const auto packed = Packed<Type, Count>::load(from);
        TILEWEFT_UNROLL
        for (int i = 0; i < all; ++i) add(i, packed[i]);
        return;
      }
      TILEWEFT_UNROLL
      for (int i = 0; i < all; ++i, from += addend.matrix.column_stride * size_of(Type)) {
        if (i < count) add(i, Packed<Type, 1>::load(from)[0]);
      }
    });
  });
}

/// Rounds the first `count` of `values`, and stores them from `to` on in a row of `matrix`.
template <std::size_t Count>
TILEWEFT_DEVICE void store_in_row(const std::array<float, Count>& values, int count, const Matrix& matrix,
                                  std::byte* to, bool is_aligned) {
  constexpr int all = Count;
  with_type(matrix.dtype, [&]<DType Type>() {
    if (is_aligned && count >= all) return Packed<Type, Count>::store(to, values.data());
    TILEWEFT_UNROLL
    for (int i = 0; i < all; ++i, to += matrix.column_stride * size_of(Type)) {
      if (i < count) Packed<Type, 1>::store(to, &values[i]);
    }
  });
}

/// The whole epilogue for one element, whose place is (column, row, batch).
TILEWEFT_DEVICE void store_element(float sum, float alpha, const Output& output, Activate function, Coordinates at) {
  std::array values{sum};
  const auto read = [&](const Addend& addend, const auto& add) {
    const std::byte* const from = addend.matrix.at(at.batch, at.outer, at.inner);
    with_type(addend.matrix.dtype, [&]<DType Type>() { add(0, Packed<Type, 1>::load(from)[0]); });
  };
  apply_epilogue(values, alpha, output, read, function);
  store_in_row(values, 1, output.matrix, output.matrix.at(at.batch, at.outer, at.inner), true);
}

/// `add_addends` and then `store_in_row`, for the elements that lie within the output's columns.
template <std::size_t Count>
TILEWEFT_DEVICE void store_neighbours(std::array<float, Count> values, const Output& output, int batch, int row,
                                      int column) {
  add_addends(values, output, batch, row, column);
  store_in_row(values, static_cast<int>(output.matrix.columns) - column, output.matrix,
               output.matrix.at(batch, row, column), output.aligned);
}

}  // namespace tileweft::detail
