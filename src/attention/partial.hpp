#pragma once

#include <numbers>

#include "attention/softmax.hpp"
#include "kernels/elements.hpp"

// Results over some of the keys: how they are merged, and how a row is finished. All of it is for one thread.

namespace tileweft::detail {

/// What a row's sums are multiplied by, and its log-sum-exp.
struct RowEnd {
  float factor;
  float lse;
};

/// For a row whose weights are 2^(factor * (score - base)). It takes in the head's sink.
TILEWEFT_DEVICE RowEnd end_row(const AttentionSetting& setting, int head, float base, float sum) {
  constexpr float ln2 = std::numbers::ln2_v<float>;
  const RowEnd end{ptx::reciprocal(sum), std::fma(base, setting.scores.factor * ln2, ptx::log2(sum) * ln2)};
  if (setting.sinks.data == nullptr) return end;
  float sink = 0;
  with_type(setting.sinks.dtype, [&]<DType Type>() { sink = Packed<Type, 1>::load(setting.sinks.at(0, 0, head))[0]; });
  if (sink == -infinity) return end;
  const float ratio = ptx::exp2(-std::abs(sink - end.lse) * std::numbers::log2e_v<float>);
  return {end.factor * ((sink > end.lse ? ratio : 1) * ptx::reciprocal(1 + ratio)),
          std::fmax(sink, end.lse) + ptx::log2(1 + ratio) * ln2};
}

/// Four neighbours in a row of the output.
struct Quad {
  int layer;
  int token;
  int head;
  int column;

  /// Rows are numbered by layer, then token, then head.
  TILEWEFT_DEVICE static Quad in_row(const Side& queries, int row, int column) {
    const int token = row / queries.heads;
    return {token / queries.tokens, token % queries.tokens, row % queries.heads, column};
  }
};

/// Their weighted values, and the sum of the weights, which is NaN if the sequence is invalid.
///
/// In memory, the quads of a row share its base and sum, which follow its `size` values.
struct Partial {
  using Values = Packed<DType::f32, 4>;
  using Totals = Packed<DType::f32, 2>;

  float base = -infinity;
  float sum = 0;
  std::array<float, 4> values{};

  TILEWEFT_DEVICE static Partial load(const float* row, int size, int column) {
    const Totals totals = *reinterpret_cast<const Totals*>(row + size);
    return {totals[0], totals[1], Values::load(reinterpret_cast<const std::byte*>(row + column)).words};
  }

  TILEWEFT_DEVICE void store(float* row, int size, int column) const {
    Values::store(reinterpret_cast<std::byte*>(row + column), values.data());
    if (column == 0) *reinterpret_cast<Totals*>(row + size) = {{base, sum}};
  }

  /// Merges `part(0)` to `part(count - 1)`, in that order, with `Depth` of them in flight.
  template <int Depth, class Part>
  TILEWEFT_DEVICE static Partial merge(int count, float factor, const Part& part) {
    Partial total;
    TILEWEFT_NO_UNROLL
    for (int first = 0; first < count; first += Depth) {
      std::array<Partial, Depth> parts{};
      TILEWEFT_UNROLL
      for (int i = 0; i < Depth; ++i) {
        if (first + i < count) parts[i] = part(first + i);
      }
      Partial next{total.base};
      TILEWEFT_UNROLL
      for (int i = 0; i < Depth; ++i) next.base = std::fmax(next.base, parts[i].base);
      next.add(total, factor);
      TILEWEFT_UNROLL
      for (int i = 0; i < Depth; ++i) next.add(parts[i], factor);
      total = next;
    }
    return total;
  }

  /// Normalises and stores a result over all the keys.
  TILEWEFT_DEVICE void finish(const AttentionSetting& setting, bool o_is_aligned, const Quad& quad) const {
    const RowEnd end = end_row(setting, quad.head, base, sum);
    std::array<float, 4> normal{};
    TILEWEFT_UNROLL
    for (int i = 0; i < 4; ++i) normal[i] = sum != 0 ? values[i] * end.factor : 0;
    const Matrix& o = setting.o.first;
    store_in_row(normal, static_cast<int>(o.columns) - quad.column, o,
                 setting.o[quad.layer].at(quad.head, quad.token, quad.column), o_is_aligned);
    if (quad.column == 0 && setting.lse.data != nullptr)
      *reinterpret_cast<float*>(setting.lse.at(quad.layer, quad.head, quad.token)) = end.lse;
  }

 private:
  TILEWEFT_DEVICE void add(const Partial& part, float factor) {
    const float weight = ptx::exp2((part.base - (base == -infinity ? 0 : base)) * factor);
    sum = std::fma(weight, part.sum, sum);
    TILEWEFT_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = std::fma(weight, part.values[i], values[i]);
  }
};

}  // namespace tileweft::detail
