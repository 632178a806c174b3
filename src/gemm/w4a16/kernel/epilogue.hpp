#pragma once

#include "kernels/tile/elements.hpp"
#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::w4a16 {

/// A lane's part of a warp tile of 16 outputs by `Tokens`: two of every 8 tokens, by two adjacent outputs.
template <int Tokens>
using WarpAccumulator = std::array<float, Tokens / 2>;

/// The epilogue of a warp tile: applies alpha, the addends and the activation, rounds once, and stores. Eight lanes
/// write a whole 32-byte sector, so it needs no shared memory.
template <int Tokens>
class W4Epilogue {
 public:
  /// For the warp tile whose first element is at (`token`, `column`). If it `is_gated`, a lane's two outputs are a gate
  /// and its up, and make one column of the result.
  TILEWEFT_DEVICE W4Epilogue(const Output& output, bool is_gated, int batch, int token, int column)
      : output_(output),
        is_gated_(is_gated),
        batch_(batch),
        token_(token + ptx::lane_index() % 4 * 2),
        column_((column + ptx::lane_index() / 4 * 2) >> (is_gated ? 1 : 0)),
        tokens_(static_cast<int>(output.matrix.rows) - token_),
        columns_(static_cast<int>(output.matrix.columns) - column_) {}

  TILEWEFT_DEVICE void write(WarpAccumulator<Tokens>& accumulator, float alpha, Activate function) const {
    if (tokens_ <= 0 || columns_ <= 0) return;
    if (is_gated_) return write_gated(accumulator, alpha, function);
    const auto read_any = [&](const Addend& addend, const auto& add) {
      with_type(addend.matrix.dtype, [&]<DType Type>() { read<Type>(addend.matrix, add); });
    };
    apply_epilogue(accumulator, alpha, output_, read_any, function);
    with_type(output_.matrix.dtype, [&]<DType Type>() { store<Type>(accumulator); });
  }

 private:
  /// Calls `action(address, i)` for each of this lane's tokens, whose two outputs are values i and i + 2.
  TILEWEFT_DEVICE void for_each_token(const Matrix& matrix, const auto& action) const {
    std::byte* at = matrix.at(batch_, token_, column_);
    const std::int64_t row_bytes = matrix.row_stride * size_of(matrix.dtype);
    TILEWEFT_UNROLL
    for (int token = 0; token < Tokens; token += 8, at += 8 * row_bytes) {
      if (token < tokens_) action(at, token / 2);
      if (token + 1 < tokens_) action(at + row_bytes, token / 2 + 1);
    }
  }

  TILEWEFT_DEVICE void write_gated(const WarpAccumulator<Tokens>& sums, float alpha, Activate function) const {
    const auto values = gated<Tokens / 4>(
        alpha, function, [&](int i) { return sums[i / 2 * 4 + i % 2]; },
        [&](int i) { return sums[i / 2 * 4 + i % 2 + 2]; });
    with_type(output_.matrix.dtype, [&]<DType Type>() {
      for_each_token(output_.matrix,
                     [&](std::byte* at, int i) { Packed<Type, 1>::store(at, &values[i / 4 * 2 + i % 2]); });
    });
  }

  template <DType Type>
  TILEWEFT_DEVICE void read(const Matrix& addend, const auto& take) const {
    // An output past the edge reads the last column again, and is never stored.
    const std::int64_t next = columns_ > 1 ? addend.column_stride * size_of(Type) : 0;
    const auto load = [](const std::byte* at) { return Packed<Type, 1>::load(at)[0]; };
    if (addend.row_stride == 0) {
      const std::byte* at = addend.at(batch_, 0, column_);
      const std::array bias{load(at), load(at + next)};
      TILEWEFT_UNROLL
      for (int i = 0; i < Tokens / 2; ++i) take(i, bias[i / 2 % 2]);
      return;
    }
    for_each_token(addend, [&](const std::byte* at, int i) {
      take(i, load(at));
      take(i + 2, load(at + next));
    });
  }

  template <DType Type>
  TILEWEFT_DEVICE void store(const WarpAccumulator<Tokens>& values) const {
    const Matrix& matrix = output_.matrix;
    if (output_.aligned && columns_ > 1) {
      return for_each_token(matrix, [&](std::byte* at, int i) {
        Packed<Type, 2>::store(at, std::array{values[i], values[i + 2]}.data());
      });
    }
    for_each_token(matrix, [&](std::byte* at, int i) {
      Packed<Type, 1>::store(at, &values[i]);
      if (columns_ > 1) Packed<Type, 1>::store(at + matrix.column_stride * size_of(Type), &values[i + 2]);
    });
  }

  const Output& output_;
  bool is_gated_;
  int batch_;
  int token_;
  int column_;
  int tokens_;   ///< The tokens from this lane's first to the edge of the output.
  int columns_;  ///< The same for columns.
};

}  // namespace tileweft::detail::w4a16
