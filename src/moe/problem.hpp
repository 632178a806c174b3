#pragma once

#include "gemm/grouped/choice.hpp"
#include "moe/slots.hpp"
#include "tileweft/moe.hpp"

namespace tileweft::detail::moe {

/// What both passes of `experts` share, checked. A matrix that is not given has no data.
struct ExpertsProblem {
  Matrix x;
  Slots slots;
  grouped::Weights gate_up;
  grouped::Weights down;
  Matrix gate_up_bias;
  Matrix down_bias;
  grouped::Gate gate;
  std::optional<Matrix> factors;

  [[nodiscard]] std::int64_t hidden() const { return x.columns; }
  [[nodiscard]] std::int64_t intermediate() const { return down.inputs(); }
  /// This rank's share of the slots.
  [[nodiscard]] grouped::Load load() const {
    return {static_cast<double>(slots.count()) * slots.experts / slots.all_experts, slots.experts};
  }
};

Matrix check_ids(Arguments& arguments, const ConstTensor& tensor, std::int64_t tokens);

ExpertsProblem check_experts(Arguments& arguments, const ConstTensor& x, const Routes& routes,
                             const ExpertWeights& weights, const ExpertsOptions& options, bool is_backward = false);

/// Checks `y`, and adds `c` to it.
Output check_result(Arguments& arguments, const Tensor& y, const Dims& sizes, const std::optional<ConstTensor>& c);

}  // namespace tileweft::detail::moe
