#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "sampling/params.hpp"
#include "tileweft/detail/ptx/thread.hpp"

// Reductions over a warp, and over a block of 32 warps, in a fixed order. A value of each type here starts as nothing,
// and takes in another with `merge`, which is commutative.

namespace tileweft::detail::sampling {

struct Max {
  float value = -largest;
  TILEWEFT_DEVICE void merge(Max other) { value = std::fmax(value, other.value); }
};

struct Sum {
  float value = 0;
  TILEWEFT_DEVICE void merge(Sum other) { value += other.value; }
};

/// The token with the highest score, and of several the first.
struct Best {
  float score = impossible;
  int token = 0;

  TILEWEFT_DEVICE void merge(Best other) {
    if (other.score > score || (other.score == score && other.token < token)) *this = other;
  }
};

/// How a pivot divides some logits.
struct Split {
  int count = 0;  ///< Of the logits that reach it.
  float least_above = largest;
  float most_below = impossible;

  TILEWEFT_DEVICE void merge(Split other) {
    count += other.count;
    least_above = std::fmin(least_above, other.least_above);
    most_below = std::fmax(most_below, other.most_below);
  }
};

template <class Value>
using WordsOf = std::array<int, sizeof(Value) / sizeof(int)>;

template <class Value>
TILEWEFT_DEVICE Value merge_in_warp(Value value) {
  TILEWEFT_UNROLL
  for (int mask = 1; mask < warp_size; mask *= 2) {
    auto words = std::bit_cast<WordsOf<Value>>(value);
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = ptx::exchange(words[i], mask);
    value.merge(std::bit_cast<Value>(words));
  }
  return value;
}

/// It lies in shared memory. Its functions are block-wide, and give every thread the result.
class BlockReduction {
 public:
  static constexpr int warps = warp_size;

  template <class Value>
  TILEWEFT_DEVICE Value merge(Value value) {
    return in_two_steps(merge_in_warp(value), [](Value part) { return merge_in_warp(part); });
  }

  /// How many threads pass true.
  TILEWEFT_DEVICE int count(bool value) {
    return in_two_steps(ptx::count_lanes(value), [](int part) { return ptx::sum_lanes(part); });
  }

 private:
  using Slot = WordsOf<Split>;

  template <class Value, class Finish>
  TILEWEFT_DEVICE Value in_two_steps(Value of_warp, const Finish& finish) {
    const int thread = ptx::thread_index();
    if (ptx::lane_index() == 0) put(parts_[thread / warp_size], of_warp);
    ptx::sync_block();
    if (thread < warp_size) {
      const Value total = finish(get<Value>(parts_[thread]));
      if (thread == 0) put(total_, total);
    }
    ptx::sync_block();
    return get<Value>(total_);
  }

  template <class Value>
  TILEWEFT_DEVICE static void put(Slot& slot, Value value) {
    const auto words = std::bit_cast<WordsOf<Value>>(value);
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) slot[i] = words[i];
  }

  template <class Value>
  TILEWEFT_DEVICE static Value get(const Slot& slot) {
    WordsOf<Value> words{};
    TILEWEFT_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = slot[i];
    return std::bit_cast<Value>(words);
  }

  std::array<Slot, warps> parts_;
  Slot total_;
};

}  // namespace tileweft::detail::sampling
