#pragma once

#include <bit>

#include "comm/collectives/params.hpp"
#include "kernels/tile/elements.hpp"

namespace tileweft::detail::comm {

/// Reads and writes a `Run` in *groups* of `Count` elements, of which the last may be short. A group takes one access
/// where the strides allow.
template <int Count>
class RunAccess {
 public:
  using Values = std::array<float, Count>;

  TILEWEFT_DEVICE explicit RunAccess(const Run& run)
      : run_(run), is_dense_(is_dense(run.matrix)), is_aligned_(is_aligned(run, is_dense_)) {}

  [[nodiscard]] TILEWEFT_DEVICE std::int64_t groups() const { return ceil_div(run_.count, Count); }

  /// `Type` must be the matrix's.
  template <DType Type>
  [[nodiscard]] TILEWEFT_DEVICE Packed<Type, Count> load(std::int64_t group) const {
    if (is_whole(group)) return Packed<Type, Count>::load(at<Type>(group * Count));
    Elements<Type> elements{};
    TILEWEFT_NO_UNROLL
    for (int i = 0; i < Count; ++i) {
      const bool exists = group * Count + i < run_.count;
      shift_in(elements,
               exists ? *reinterpret_cast<const Element<Type>*>(at<Type>(group * Count + i)) : Element<Type>{});
    }
    return std::bit_cast<Packed<Type, Count>>(elements);
  }

  template <DType Type>
  TILEWEFT_DEVICE void store(std::int64_t group, const Packed<Type, Count>& packed) const {
    if (is_whole(group)) {
      *reinterpret_cast<Packed<Type, Count>*>(at<Type>(group * Count)) = packed;
      return;
    }
    auto elements = std::bit_cast<Elements<Type>>(packed);
    TILEWEFT_NO_UNROLL
    for (std::int64_t i = group * Count; i < std::min((group + 1) * Count, run_.count); ++i) {
      *reinterpret_cast<Element<Type>*>(at<Type>(i)) = elements[0];
      shift_in(elements, Element<Type>{});
    }
  }

  template <DType Type>
  TILEWEFT_DEVICE static Packed<Type, Count> rounded(const Values& values) {
    Packed<Type, Count> packed;
    Packed<Type, Count>::store(reinterpret_cast<std::byte*>(&packed), values.data());
    return packed;
  }

 private:
  template <DType Type>
  using Element = std::conditional_t<Type == DType::f32, std::uint32_t, std::uint16_t>;
  template <DType Type>
  using Elements = std::array<Element<Type>, Count>;

  /// Shifts the array down and appends `last`, because registers cannot be indexed by a loop's counter.
  template <class Word>
  TILEWEFT_DEVICE static void shift_in(std::array<Word, Count>& words, Word last) {
    TILEWEFT_UNROLL
    for (int i = 1; i < Count; ++i) words[i - 1] = words[i];
    words[Count - 1] = last;
  }

  TILEWEFT_DEVICE static bool is_dense(const Matrix& matrix) {
    return (matrix.columns == 1 || matrix.column_stride == 1) &&
           (matrix.rows == 1 || matrix.row_stride == matrix.columns) &&
           (matrix.batches == 1 || matrix.batch_stride == matrix.rows * matrix.columns);
  }

  TILEWEFT_DEVICE static bool is_aligned(const Run& run, bool dense) {
    const Matrix& matrix = run.matrix;
    const bool has_whole_rows =
        matrix.column_stride == 1 &&
        ((matrix.columns | (matrix.rows > 1 ? matrix.row_stride : 0) | matrix.batch_stride) & (Count - 1)) == 0;
    return (reinterpret_cast<std::uintptr_t>(matrix.data) & (Count * size_of(matrix.dtype) - 1)) == 0 &&
           (dense || has_whole_rows);
  }

  [[nodiscard]] TILEWEFT_DEVICE bool is_whole(std::int64_t group) const {
    return is_aligned_ && (group + 1) * Count <= run_.count;
  }

  template <DType Type>
  [[nodiscard]] TILEWEFT_DEVICE std::byte* at(std::int64_t index) const {
    const Matrix& matrix = run_.matrix;
    index += run_.first;
    if (is_dense_) return matrix.data + index * size_of(Type);
    const std::int64_t line = index / matrix.columns;
    const std::int64_t batch = line / matrix.rows;
    return matrix.at(batch, line - batch * matrix.rows, index - line * matrix.columns);
  }

  Run run_;
  bool is_dense_;
  bool is_aligned_;
};

}  // namespace tileweft::detail::comm
