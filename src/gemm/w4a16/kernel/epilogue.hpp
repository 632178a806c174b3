#pragma once

#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {

/// A lane's part of a warp tile of 16 outputs by `Tokens`: two of every 8 tokens, by two adjacent outputs.
template <int Tokens>
using WarpAccumulator = std::array<float, Tokens / 2>;

/// The epilogue of a warp tile: applies alpha and the addends, rounds once, and stores. Eight lanes write a whole
/// 32-byte sector, so it needs no shared memory.
template <int Tokens>
class W4Epilogue {
 public:
  /// For the warp tile whose first element is at (`token`, `column`).
  TILEWEFT_DEVICE W4Epilogue(const Output& output, int batch, int token, int column)
      : output_(output),
        batch_(batch),
        token_(token + ptx::lane_index() % 4 * 2),
        column_(column + ptx::lane_index() / 4 * 2),
        tokens_(static_cast<int>(output.matrix.rows) - token_),
        columns_(static_cast<int>(output.matrix.columns) - column_) {}

  TILEWEFT_DEVICE void write(WarpAccumulator<Tokens>& accumulator, float alpha) const {
    if (tokens_ <= 0 || columns_ <= 0) return;
    TILEWEFT_UNROLL
    for (int i = 0; i < Tokens / 2; ++i) accumulator[i] *= alpha;
    TILEWEFT_NO_UNROLL
    for (int term = 0; term < output_.addend_count; ++term) {
      const Addend& addend = output_.addends[term];
      with_type(addend.matrix.dtype, [&]<DType Type>() { add<Type>(accumulator, addend); });
    }
    with_type(output_.matrix.dtype, [&]<DType Type>() { store<Type>(accumulator); });
  }

 private:
  /// Calls `action(address, first output, second output)` for each of this lane's tokens.
  template <class Action>
  TILEWEFT_DEVICE void for_each_token(WarpAccumulator<Tokens>& accumulator, const Matrix& matrix,
                                      const Action& action) const {
    std::byte* at = matrix.at(batch_, token_, column_);
    const std::int64_t row_bytes = matrix.row_stride * size_of(matrix.dtype);
    TILEWEFT_UNROLL
    for (int token = 0; token < Tokens; token += 8, at += 8 * row_bytes) {
      if (token < tokens_) action(at, accumulator[token / 2], accumulator[token / 2 + 2]);
      if (token + 1 < tokens_) action(at + row_bytes, accumulator[token / 2 + 1], accumulator[token / 2 + 3]);
    }
  }

  template <DType Type>
  TILEWEFT_DEVICE void add(WarpAccumulator<Tokens>& accumulator, const Addend& addend) const {
    // An output past the edge reads the last column again, and is never stored.
    const std::int64_t next = columns_ > 1 ? addend.matrix.column_stride * size_of(Type) : 0;
    const auto load = [](const std::byte* at) { return Packed<Type, 1>::load(at)[0]; };
    if (addend.matrix.row_stride == 0) {
      const std::byte* at = addend.matrix.at(batch_, 0, column_);
      const std::array bias{load(at), load(at + next)};
      TILEWEFT_UNROLL
      for (int i = 0; i < Tokens / 2; ++i) accumulator[i] += addend.scale * bias[i / 2 % 2];
      return;
    }
    for_each_token(accumulator, addend.matrix, [&](const std::byte* at, float& first, float& second) {
      first += addend.scale * load(at);
      second += addend.scale * load(at + next);
    });
  }

  template <DType Type>
  TILEWEFT_DEVICE void store(WarpAccumulator<Tokens>& accumulator) const {
    const Matrix& matrix = output_.matrix;
    if (output_.aligned && columns_ > 1) {
      return for_each_token(accumulator, matrix, [](std::byte* at, float first, float second) {
        Packed<Type, 2>::store(at, std::array{first, second}.data());
      });
    }
    for_each_token(accumulator, matrix, [&](std::byte* at, float first, float second) {
      Packed<Type, 1>::store(at, &first);
      if (columns_ > 1) Packed<Type, 1>::store(at + matrix.column_stride * size_of(Type), &second);
    });
  }

  const Output& output_;
  int batch_;
  int token_;
  int column_;
  int tokens_;   ///< The tokens from this lane's first to the edge of the output.
  int columns_;  ///< The same for columns.
};

}  // namespace tileweft::detail::w4a16
