#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <numbers>

#include "tileweft/attention_options.hpp"
#include "tileweft/detail/ptx/math.hpp"

// What happens to a *score*, the dot product of a query and a key, before the mask and the softmax. Every kernel and
// the CPU back end run this code.

namespace tileweft::detail::attention {

/// Which score is being changed. Kernels also change the scores that pad their tiles, and mask or drop them afterwards.
/// So `query`, `key` and `head` may be out of range, and a change that reads memory must clamp them.
struct ScorePlace {
  int sequence;
  int head;      ///< The query's head.
  int query;     ///< Counted within the sequence.
  int key;       ///< Counted within the sequence, or within this rank's part of it.
  int position;  ///< The key that the query lines up with, counted as `key` is: see `Mask::position`.

  /// The place that lies so many queries and keys further on.
  [[nodiscard]] constexpr ScorePlace moved(int queries, int keys) const {
    return {sequence, head, query + queries, key + keys, position + queries};
  }
};

/// A functor that changes one score. It is passed to kernels by value.
template <class Change>
concept ScoreChange = requires(const Change change, float score, const ScorePlace& place) {
  { change(score, place) } -> std::same_as<float>;
  // Whether the call asks for this change. Only `Softcap` is always skipped when it is off, so any other
  // change must then return the score as it is.
  { change.is_on() } -> std::same_as<bool>;
  // The setting that all ranks of a call must agree on.
  { change.setting() } -> std::same_as<double>;
  // Whether the result depends on the place. Kernels keep track of places only if some change says so.
  { Change::reads_place } -> std::convertible_to<bool>;
};

/// The part of the scale that cannot wait for `ScoreChanges::factor`.
struct Scale {
  static constexpr bool reads_place = false;

  float multiplier = 1;

  [[nodiscard]] constexpr bool is_on() const { return multiplier != 1; }
  [[nodiscard]] constexpr double setting() const { return multiplier; }
  TILEWEFT_ANYWHERE float operator()(float score, const ScorePlace& /*place*/) const { return score * multiplier; }
};

/// softcap * tanh(score / softcap). `Scale` does the division, and `ScoreChanges::factor` the multiplication.
struct Softcap {
  static constexpr bool reads_place = false;

  bool caps = false;

  [[nodiscard]] constexpr bool is_on() const { return caps; }
  [[nodiscard]] constexpr double setting() const { return caps ? 1 : 0; }
  TILEWEFT_ANYWHERE float operator()(float score, const ScorePlace& /*place*/) const { return ptx::tanh(score); }
};

/// All of a call's score changes. A changed score s has the unnormalised probability 2^(factor * s).
struct ScoreChanges {
  /// Whether any change is on, and whether `Softcap` is, in the one byte that a mainloop tests. A usual call has no
  /// change, since its scale is all in `factor`.
  enum class Kind : std::uint8_t { none, uncapped, capped };

  Kind kind = Kind::none;
  Scale scale;
  /// Positive, so that it keeps the scores' order. It is free, because the softmax fuses it with a subtraction.
  float factor = std::numbers::log2e_v<float>;

  /// Calls `visit` with each change, in the order in which they apply.
  template <class Visit>
  constexpr void for_each(const Visit& visit) const {
    visit(scale);
    visit(Softcap{kind == Kind::capped});
  }

  /// Changes an array of scores. `place_of(i)` gives the place of `scores[i]`.
  template <class Scores, class PlaceOf>
  TILEWEFT_ANYWHERE void operator()(Scores& scores, const PlaceOf& place_of) const {
    if (kind == Kind::none) return;
    // A branch around each change would make the Hopper kernel of three warpgroups spill. So there is one path with
    // places and one without, and each path branches only around the costly `Softcap`.
    reads_place() ? apply<true>(scores, place_of) : apply<false>(scores, place_of);
  }

  /// Whether a change that is on reads the place.
  [[nodiscard]] constexpr bool reads_place() const {
    bool reads = false;
    for_each([&](const auto& change) { reads = reads || (change.reads_place && change.is_on()); });
    return reads;
  }

 private:
  template <bool WithPlaces, class Scores, class PlaceOf>
  TILEWEFT_ANYWHERE void apply(Scores& scores, const PlaceOf& place_of) const {
    for_each([&]<ScoreChange Change>(const Change& change) {
      if constexpr (WithPlaces || !Change::reads_place) {
        if (std::same_as<Change, Softcap> && !change.is_on()) return;
        TILEWEFT_UNROLL
        for (int i = 0; i < static_cast<int>(scores.size()); ++i) scores[i] = change(scores[i], place_of(i));
      }
    });
  }
};

/// Whether there is any kind of change that reads the place.
inline constexpr bool scores_have_places = [] {
  bool reads = false;
  ScoreChanges{}.for_each([&](const auto& change) { reads = reads || change.reads_place; });
  return reads;
}();

/// Checks the options that change scores, and sets up their functors. `arguments` is the call's `Arguments`, which
/// kernel files do not include.
ScoreChanges check_score_changes(const auto& arguments, const AttentionOptions& options, float scale) {
  constexpr float vast = 1e30F;
  if (!std::isfinite(scale)) arguments.reject("scale is {}, but must be finite", scale);
  if (!std::isfinite(options.softcap) || options.softcap < 0)
    arguments.reject("softcap is {}, but must be finite and positive, or 0 for none", options.softcap);

  using enum ScoreChanges::Kind;
  ScoreChanges changes;
  if (options.softcap > 0 && options.softcap < vast) {  // A larger softcap has no effect.
    changes.scale = {std::clamp(scale / options.softcap, -vast, vast)};
    changes.kind = capped;
    changes.factor *= options.softcap;
  } else if (std::abs(scale) < 1 / vast) {
    changes.scale = {scale};
  } else {
    changes.scale = {std::copysign(1.0F, scale)};
    changes.factor = std::min(changes.factor * std::abs(scale), std::numeric_limits<float>::max());
  }
  changes.for_each([&](const auto& change) {
    if (change.is_on() && changes.kind == none) changes.kind = uncapped;
  });
  return changes;
}

}  // namespace tileweft::detail::attention
