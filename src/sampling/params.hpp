#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "runtime/matrix.hpp"
#include "sampling/noise.hpp"

namespace tileweft::detail::sampling {

inline constexpr float largest = std::numeric_limits<float>::max();
inline constexpr float impossible = -std::numeric_limits<float>::infinity();

/// Makes a logit finite or `impossible`.
TILEWEFT_ANYWHERE float cleaned(float logit) { return logit > impossible ? std::fmin(logit, largest) : impossible; }

/// A checked `PerRow`.
template <class Number, class Element>
struct Option {
  Number number;
  const Element* elements;  ///< Or null.
  std::int64_t stride;

  TILEWEFT_ANYWHERE Number operator[](int row) const { return elements == nullptr ? number : elements[row * stride]; }
};

/// One row's options, whatever their tensors held.
struct Rule {
  bool is_greedy;
  float scale;  ///< From differences of logits to base-2 logarithms of odds. It is positive and finite.
  int top_k;    ///< Or 0.
  float top_p;  ///< Only a value below 1 has an effect.
  GumbelNoise noise;

  /// The base-2 logarithm of the odds of a logit against a finite one that is no less.
  [[nodiscard]] TILEWEFT_ANYWHERE float log_odds(float logit, float max) const { return (logit - max) * scale; }

  /// Of any set of tokens, the one with the highest score is a draw from their softmax: the Gumbel-max trick.
  [[nodiscard]] TILEWEFT_ANYWHERE float score(float logit, float max, int token) const {
    return log_odds(logit, max) + (is_greedy ? 0 : noise(token));
  }
};

/// A *group* is 256 neighbouring tokens, which a warp reads at once.
inline constexpr int group_size = 256;

/// What the kernel's first pass keeps of a group.
struct alignas(16) GroupSummary {
  float max;    ///< The largest logit, but at least the least finite float. The next two are relative to it.
  float mass;   ///< The sum of the odds.
  float score;  ///< The highest.
  int token;    ///< The one with that score.
};

struct SampleParams {
  Matrix logits;
  Matrix tokens;  ///< [B, 1] or [B, 2].
  Option<float, float> temperature;
  Option<std::int64_t, int> top_k;
  Option<float, float> top_p;
  Option<std::int64_t, int> seed;
  Option<std::int64_t, int> position;

  // The rest is for the kernel.
  int slices = 1;                     ///< Blocks that share a row.
  GroupSummary* summaries = nullptr;  ///< [B, groups]
  int* counters = nullptr;            ///< One for each row, if there are several slices.

  [[nodiscard]] constexpr int groups() const { return ceil_div(static_cast<int>(logits.columns), group_size); }

  [[nodiscard]] TILEWEFT_ANYWHERE Rule rule(int row) const {
    const float heat = temperature[row];
    const std::int64_t count = top_k[row];
    const float share = top_p[row];
    const bool is_greedy = !(heat > 0);
    // Within these bounds, the reciprocal and the scale are normal floats.
    const float inverse = ptx::reciprocal(std::fmin(std::fmax(heat, 0x1p-120F), 0x1p120F));
    return {.is_greedy = is_greedy,
            .scale = is_greedy ? 1 : inverse * std::numbers::log2e_v<float>,
            .top_k = !is_greedy && count > 0 && count < logits.columns ? static_cast<int>(count) : 0,
            .top_p = is_greedy ? 1 : share,
            .noise = GumbelNoise(seed[row], seed.elements == nullptr ? row : 0, position[row])};
  }

  TILEWEFT_ANYWHERE void store(int row, int token) const {
    int* const to = reinterpret_cast<int*>(tokens.at(0, row, 0));
    to[0] = token;
    if (tokens.columns == 2) to[tokens.column_stride] = 0;
  }
};

}  // namespace tileweft::detail::sampling
