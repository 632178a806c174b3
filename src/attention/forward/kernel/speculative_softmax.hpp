#pragma once

#include "attention/common/softmax.hpp"

namespace tileweft::detail::attention {

/// An online softmax that does not look for the maximum in most KV blocks. It exponentiates on the guess that the
/// running maximum is still near enough, and learns from the sum whether it was.
///
/// A wrong guess wastes the block's exponentials, so two things keep wrong guesses rare however widely the scores are
/// spread. bf16 has exponents to spare, so its probabilities start 2^24 times too small and may reach 2^20, which lets
/// scores rise by 30. And while the maximum is leaping, no guess is made.
template <Half Type>
class SpeculativeSoftmax : OnlineSoftmax {
 public:
  [[nodiscard]] TILEWEFT_DEVICE RowTotals totals() const {
    return {totals_.running_max, {totals_.sum[0] * unit, totals_.sum[1] * unit}, unit};
  }

  /// Whether the next KV block is worth a call of `try_to_exponentiate`.
  [[nodiscard]] TILEWEFT_DEVICE bool is_settled() const { return is_settled_; }

  /// The exact path: updates the running maximum, and turns scores into probabilities in place. Returns the factors
  /// that rescale the output accumulator.
  template <std::size_t Count>
  TILEWEFT_DEVICE RowPair exponentiate(std::array<float, Count>& scores, float factor) {
    const RowPair before = totals_.running_max;
    RowPair rescale{};
    const RowPair offset = update_max(scores, factor, rescale, bias);
    const auto has_settled = [&](int row) {
      return offset_[row] < infinity && (before[row] == -infinity || rescale[row] > leap);
    };
    is_settled_ = ptx::all_lanes(has_settled(0) && has_settled(1));
    exponentiate_from(offset, scores, factor);
    return rescale;
  }

  /// The fast path: computes rounded probabilities with the running maximum as it is. If any lane's sum
  /// exceeds `most`, it returns false and has changed only `probabilities`.
  ///
  /// An MMA may still be reading `probabilities`. So two slices of 16 keys are computed first, and `claim` is called
  /// before any write, with a sum that depends on those slices and is never negative.
  template <std::size_t Count, class Claim>
  TILEWEFT_DEVICE bool try_to_exponentiate(const std::array<float, Count>& scores, float factor,
                                           std::array<Fragment, Count / 8>& probabilities, const Claim& claim) {
    constexpr int early_slices = 2;
    RowPair sum{-0.0F, -0.0F};
    const auto exponentiate_slice = [&](int slice) {
      Fragment rounded{};
      TILEWEFT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const float left = ptx::exp2(std::fma(scores[8 * slice + 2 * pair], factor, offset_[pair % 2]));
        const float right = ptx::exp2(std::fma(scores[8 * slice + 2 * pair + 1], factor, offset_[pair % 2]));
        sum[pair % 2] += left + right;
        rounded[pair] = ptx::pack<Type>(left, right);
      }
      return rounded;
    };
    std::array<Fragment, early_slices> early{};
    TILEWEFT_UNROLL
    for (int slice = 0; slice < early_slices; ++slice) early[slice] = exponentiate_slice(slice);
    // Without the last term, ptxas could prove the sign and drop the dependence.
    claim(sum[0] + sum[1] + totals_.sum[0]);
    TILEWEFT_UNROLL
    for (int slice = 0; slice < int{Count} / 8; ++slice)
      probabilities[slice] = slice < early_slices ? early[slice] : exponentiate_slice(slice);
    const RowPair total{totals_.sum[0] + sum[0], totals_.sum[1] + sum[1]};
    if (!ptx::all_lanes((is_f16 ? sum[0] + sum[1] : total[0] + total[1]) <= most)) return false;
    totals_.sum = total;
    return true;
  }

 private:
  static constexpr bool is_f16 = Type == Half::f16;
  static constexpr int bias = is_f16 ? 0 : 24;
  static constexpr auto unit = static_cast<float>(std::int64_t{1} << bias);
  /// f16 must hold each probability, so this bounds one KV block's sum. In bf16 it bounds the running sum, whose
  /// product with any value from 1e-30 to 1e30 must fit the fp32 accumulator.
  static constexpr float most = is_f16 ? 0x1p15F : 0x1p20F;
  /// A rescale below this means that the maximum rose by over half of what a guess survives.
  static constexpr float leap = is_f16 ? 0x1p-8F : 0x1p-22F;

  bool is_settled_ = false;
};

}  // namespace tileweft::detail::attention
