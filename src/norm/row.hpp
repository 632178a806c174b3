#pragma once

#include "kernels/tile/elements.hpp"
#include "norm/setting.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/ptx/thread.hpp"

// What every kernel with a norm needs.

namespace tileweft::detail {

/// Warp-wide: every lane gets the same sum.
TILEWEFT_DEVICE float sum_over_warp(float value) {
  TILEWEFT_UNROLL
  for (int mask = warp_size / 2; mask > 0; mask /= 2) value += ptx::exchange(value, mask);
  return value;
}

/// The eight elements of a row from `from` on, of which `count` exist. The others are 0. They are not yet widened, so
/// the thread need not wait for them.
template <DType Type>
TILEWEFT_DEVICE Packed<Type, 8> load_octet(const std::byte* from, std::int64_t stride, int count, bool is_aligned) {
  if (is_aligned && count >= 8) return Packed<Type, 8>::load(from);
  Packed<Type, 8> octet{};
  TILEWEFT_UNROLL
  for (int i = 0; i < 8; ++i, from += stride * size_of(Type)) {
    if (i >= count) break;
    const auto word = Packed<Type, 1>::load(from).words[0];
    if constexpr (Type == DType::f32) {
      octet.words[i] = word;
    } else {
      octet.words[i / 2] |= std::uint32_t{word} << (i % 2 * 16);
    }
  }
  return octet;
}

/// Block-wide: brings a norm's first weights into L2.
TILEWEFT_DEVICE void prefetch_weights(const NormSetting& norm) {
  const int column = ptx::thread_index() * 32;
  if (column < norm.weight.columns) ptx::prefetch_line(norm.weight.at(0, 0, column));
}

/// The weights of eight columns, with the offset added.
TILEWEFT_DEVICE Octet load_weights(const NormSetting& norm, int column) {
  const Matrix& weight = norm.weight;
  Octet weights{};
  with_type(weight.dtype, [&]<DType Type>() {
    const auto octet = load_octet<Type>(weight.at(0, 0, column), weight.column_stride,
                                        static_cast<int>(weight.columns) - column, norm.is_aligned);
    TILEWEFT_UNROLL
    for (int i = 0; i < 8; ++i) weights[i] = octet[i] + norm.weight_offset;
  });
  return weights;
}

template <DType Type>
TILEWEFT_DEVICE void add_squares(float& sum, const Packed<Type, 8>& octet) {
  TILEWEFT_UNROLL
  for (int i = 0; i < 8; ++i) sum += octet[i] * octet[i];
}

}  // namespace tileweft::detail
