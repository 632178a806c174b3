#pragma once

#include <vector>

#include "attention/common/problem.hpp"

namespace tileweft::detail::attention {

/// The definition of attention, in fp64, for one head of one sequence of a problem on the host. It reads the options,
/// and not the mask or the score changes that the back ends share.
class AttentionReference {
 public:
  struct Value {
    double value = 0;
    /// How far a correct result may be from `value`, before the result's own rounding.
    double tolerance = 0;
  };

  struct Row {
    std::vector<Value> o;
    Value lse;
  };

  AttentionReference(const AttentionProblem& problem, int sequence, int head);

  [[nodiscard]] Row row(int query) const;

 private:
  /// The key that `query` lines up with.
  [[nodiscard]] int position(int query) const;
  [[nodiscard]] std::vector<int> visible_keys(int query) const;
  /// The logits of `query` for each of `keys`.
  [[nodiscard]] std::vector<Value> logits(int query, const std::vector<int>& keys) const;

  const AttentionProblem& problem_;
  int query_count_;
  int key_count_;
  Matrix q_;
  std::vector<float> k_;
  std::vector<float> v_;
  double sink_;
};

}  // namespace tileweft::detail::attention
