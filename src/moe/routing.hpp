#pragma once

#include <bit>
#include <cmath>
#include <string>

#include "runtime/matrix.hpp"
#include "tileweft/detail/host_device.hpp"
#include "tileweft/moe.hpp"

namespace tileweft::detail::moe {

/// A checked call of `route`, with the arithmetic that its kernel and the CPU share.
struct RouteParams {
  static constexpr int warps = 8;  ///< Of a block. Each takes one token at a time.
  static constexpr int most_choices = 32;
  /// The key of an expert that can no longer be chosen. It is below that of any float.
  static constexpr std::uint32_t out = 0;

  /// There is one for each power of two from 128 `experts` on.
  static std::string kernel(int experts, bool by_score) {
    return (by_score ? "route_by_score_" : "route_") + std::to_string(std::bit_ceil<unsigned>(std::max(experts, 128)));
  }

  Matrix logits;
  Matrix ids;
  Matrix weights;
  Matrix bias;
  Scoring scoring;
  bool normalize;
  float scale;
  int groups;
  int top_groups;
  int group_top_k;
  int block_tokens = warps;  ///< Those that a block routes at a time.

  [[nodiscard]] constexpr int experts() const { return static_cast<int>(logits.columns); }
  [[nodiscard]] constexpr int top_k() const { return static_cast<int>(ids.columns); }
  /// Otherwise the logits decide, which keep apart what a saturated score would tie.
  [[nodiscard]] constexpr bool chooses_by_score() const { return bias.data != nullptr || groups > 1; }

  /// For the softmax, `largest` is the token's largest logit, and `sum` that of exp(logit - largest).
  [[nodiscard]] TILEWEFT_ANYWHERE float score(float logit, float largest, float sum) const {
    return scoring == Scoring::softmax ? std::exp(logit - largest) / sum : 1 / (1 + std::exp(-logit));
  }
  [[nodiscard]] TILEWEFT_ANYWHERE float weight(float score, float sum_of_chosen) const {
    return (normalize ? score / (sum_of_chosen + 1e-20F) : score) * scale;
  }

  /// Keys are in the order of their floats. NaN counts as the least.
  TILEWEFT_ANYWHERE static std::uint32_t key_of(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(std::isnan(value) ? -HUGE_VALF : value + 0.0F);
    return bits >> 31U == 0 ? bits | 1U << 31U : ~bits;
  }
  TILEWEFT_ANYWHERE static float value_of(std::uint32_t key) {
    return std::bit_cast<float>(key >> 31U == 0 ? ~key : key ^ 1U << 31U);
  }

  /// The key of a group, from the keys of all experts. The walk starts at the group's number, which spreads a warp's
  /// reads over the banks of shared memory.
  [[nodiscard]] TILEWEFT_ANYWHERE std::uint32_t group_key(const std::uint32_t* keys, int group) const {
    const int size = experts() / groups;
    std::uint32_t best = out;
    std::uint32_t second = out;
    for (int i = 0, at = group % size; i < size; ++i, at = at + 1 < size ? at + 1 : 0) {
      const std::uint32_t key = keys[group * size + at];
      second = std::max(second, std::min(best, key));
      best = std::max(best, key);
    }
    return group_top_k == 1 || size == 1 ? best : key_of(value_of(best) + value_of(second));
  }
};

}  // namespace tileweft::detail::moe
