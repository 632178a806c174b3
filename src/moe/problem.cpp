#include "moe/problem.hpp"

#include <cmath>

namespace tileweft::detail::moe {
namespace {

grouped::Gate check_gate(const Arguments& arguments, const ExpertsOptions& options) {
  if (static_cast<std::size_t>(options.activation) >= activation_names.size())
    arguments.reject("activation {} is unknown", static_cast<int>(options.activation));
  if (options.gating != Gating::halves && options.gating != Gating::interleaved)
    arguments.reject("gating must be halves or interleaved");
  if (!(options.limit > 0)) arguments.reject("limit is {}, but must be above 0", options.limit);
  if (!std::isnormal(options.gate_scale))
    arguments.reject("gate_scale is {}, but must be finite and not 0", options.gate_scale);
  if (!std::isfinite(options.up_offset)) arguments.reject("up_offset is {}, but must be finite", options.up_offset);
  return {options.gating,     {options.activation},   options.limit,
          options.gate_scale, 1 / options.gate_scale, options.up_offset};
}

Slots check_slots(Arguments& arguments, const Routes& routes, std::int64_t tokens, int experts,
                  const ExpertsOptions& options) {
  const Matrix ids = check_ids(arguments, routes.ids, tokens);
  if (experts < 1 || experts > max_experts)
    arguments.reject("there are {} experts, but must be from 1 to {}", experts, max_experts);
  const std::int64_t end = std::int64_t{options.first_expert} + experts;
  if (options.first_expert < 0 || end > options.all_experts.value_or(max_extent)) {
    arguments.reject("the weights are those of experts {} to {}, which must lie within all {}", options.first_expert,
                     end - 1, options.all_experts.value_or(max_extent));
  }
  return {ids, grouped::check_floats(arguments, "weights", routes.weights, routes.ids.sizes, false),
          options.first_expert, experts, options.all_experts.value_or(static_cast<int>(end))};
}

}  // namespace

Matrix check_ids(Arguments& arguments, const ConstTensor& tensor, std::int64_t tokens) {
  const Matrix ids = arguments.integers("ids", tensor, 2);
  if (ids.rows != tokens)
    arguments.reject("ids is {}, but must have a row for each of {} tokens", shape_text(tensor.sizes), tokens);
  if (ids.rows * ids.columns > max_extent)
    arguments.reject("ids is {}, but must have at most {} elements", shape_text(tensor.sizes), max_extent);
  return ids;
}

ExpertsProblem check_experts(Arguments& arguments, const ConstTensor& x, const Routes& routes,
                             const ExpertWeights& weights, const ExpertsOptions& options, bool is_backward) {
  const Matrix tokens = grouped::check_rows(arguments, "x", x);
  const grouped::Weights gate_up = grouped::check_weights(arguments, "gate_up", weights.gate_up, "x", x.dtype);
  const grouped::Weights down = grouped::check_weights(arguments, "down", weights.down, "x", x.dtype);
  if (gate_up.inputs() != tokens.columns || gate_up.outputs() % 2 != 0)
    arguments.reject("gate_up is {}, but must be [experts, 2 x intermediate, {}]", shape_text(gate_up.sizes()),
                     tokens.columns);
  if (const Dims sizes{gate_up.groups(), tokens.columns, gate_up.outputs() / 2}; down.sizes() != sizes)
    arguments.reject("down is {}, but must be {}", shape_text(down.sizes()), shape_text(sizes));
  if (gate_up.packed.has_value() != down.packed.has_value())
    arguments.reject(ErrorKind::unsupported, "gate_up and down must both have 4 bits, or neither");
  ExpertsProblem problem{tokens,
                         check_slots(arguments, routes, tokens.rows, gate_up.groups(), options),
                         gate_up,
                         down,
                         grouped::check_bias(arguments, "gate_up_bias", weights.gate_up_bias, gate_up, x.dtype),
                         grouped::check_bias(arguments, "down_bias", weights.down_bias, down, x.dtype),
                         check_gate(arguments, options),
                         std::nullopt};
  if (is_backward && !options.factors) arguments.reject("factors must hold what the forward pass left there");
  if (options.factors)
    problem.factors = grouped::check_floats(arguments, "factors", *options.factors,
                                            {problem.slots.count(), gate_up.outputs()}, !is_backward, x.dtype);
  grouped::require_few_tiles(arguments, gate_up.groups(), problem.slots.count(),
                             std::max(gate_up.outputs(), tokens.columns));
  return problem;
}

Output check_result(Arguments& arguments, const Tensor& y, const Dims& sizes, const std::optional<ConstTensor>& c) {
  Output output(grouped::check_floats(arguments, "y", y, sizes, true));
  if (c) output.add(is_same_view(*c, y) ? output.matrix : grouped::check_floats(arguments, "c", *c, sizes, false), 1);
  return output;
}

}  // namespace tileweft::detail::moe
