#include "gemm/grouped/steps.hpp"
#include "gemm/w4a16/expand.hpp"
#include "moe/forward.hpp"

// With a for a row's gated values and w for its slot's weight, the backward pass is:
//
//     g = dy * down        d_w = g . a        d_factors = gate'(w g)
//     d_down = dy^T * (w a)        d_gate_up = d_factors^T * x        dx = the sum over slots of d_factors * gate_up
//
// So it needs neither the gathered tokens nor the experts' outputs from the forward pass.

namespace tileweft {
namespace detail::moe {
namespace {

/// `ExpertsGradients`, checked.
struct Gradients {
  Matrix dy;
  std::optional<Matrix> dx;
  std::optional<Matrix> d_weights;
  std::optional<Matrix> d_gate_up;
  std::optional<Matrix> d_down;
  std::optional<Matrix> d_gate_up_bias;
  std::optional<Matrix> d_down_bias;
};

/// The weights that take a product's gradient to its input's.
grouped::Weights transposed(Scratch& scratch, const grouped::Weights& weights) {
  if (!weights.packed) return {weights.matrix.transposed()};
  const Matrix expanded =
      scratch.place(padded_matrix(weights.matrix.dtype, weights.groups(), weights.inputs(), weights.outputs()));
  if (!scratch.is_rehearsal())
    w4a16::expand_weight(scratch.queue(), *weights.packed, weights.matrix.data, 0, 0, expanded.transposed());
  return {expanded};
}

/// A bias's gradient, [experts, outputs], as the gradient of weights with one output.
Matrix as_weights(const Matrix& bias) {
  return {bias.data, bias.dtype, bias.rows, 1, bias.columns, bias.row_stride, 0, bias.column_stride};
}

void run_backward(Scratch& scratch, ExpertsProblem problem, const Gradients& gradients) {
  const DType type = problem.x.dtype;
  const std::int64_t count = problem.slots.count();
  const std::int64_t outputs = problem.gate_up.outputs();
  ExpertsProblem turned = problem;
  turned.down = transposed(scratch, problem.down);
  turned.gate_up = gradients.dx ? transposed(scratch, problem.gate_up) : turned.down;
  const Sorting sorting = sort_slots(scratch, problem.slots, tile_rows_for(scratch, turned));
  int turn = 0;
  const auto multiply = [&](const Matrix& rows, const grouped::Weights& weights, const Matrix& d) {
    grouped::multiply(scratch, {.source = {rows}, .weights = weights, .d = d, .turn = turn++}, sorting.list,
                      problem.load());
  };
  const auto sum_rows = [&](const Matrix& dy, const Matrix& x, const Matrix& dw) {
    grouped::multiply_along_rows(scratch, {dy, x, dw}, sorting.list);
  };

  // It holds dy, then the terms of dx, and then x.
  const Matrix rows = scratch.matrix(type, count, problem.hidden());
  const GateGradientParams gating{gating_of(scratch, problem, sorting, problem.factors.value_or(Matrix{})),
                                  scratch.matrix(type, count, outputs),
                                  gradients.d_weights.value_or(Matrix{}),
                                  rows,
                                  gradients.d_weights ? problem.down_bias : Matrix{},
                                  scratch.matrix(type, count, 1),
                                  scratch.matrix(type, count, 1)};
  run_step(scratch, SpreadParams{problem.slots, sorting.row_of_slot, Output(gradients.dy), rows});
  multiply(rows, turned.down, gating.gated);
  run_step(scratch, gating);
  if (gradients.d_down) sum_rows(rows, gating.gated, *gradients.d_down);
  if (gradients.d_down_bias) sum_rows(gating.row_weights, rows, as_weights(*gradients.d_down_bias));
  if (gradients.d_gate_up_bias) sum_rows(gating.ones, gating.d_factors, as_weights(*gradients.d_gate_up_bias));
  if (gradients.dx) {
    multiply(gating.d_factors, turned.gate_up, rows);
    problem.slots.weights = {};
    run_step(scratch, CombineParams{problem.slots, sorting.row_of_slot, rows, Output(*gradients.dx)});
  }
  if (gradients.d_gate_up) {
    run_step(scratch, SpreadParams{problem.slots, sorting.row_of_slot, Output(problem.x), rows});
    sum_rows(gating.d_factors, rows, *gradients.d_gate_up);
  }
}

grouped::Call check_backward(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                             const ExpertsGradients& given, const ExpertsOptions& options, const Launch& launch) {
  Arguments arguments("experts_backward", x.device, "x");
  const ExpertsProblem problem = check_experts(arguments, x, routes, weights, options, true);
  const auto check = [&](std::string_view name, const std::optional<Tensor>& tensor, const Dims& sizes) {
    return tensor ? std::optional(grouped::check_floats(arguments, name, *tensor, sizes, true)) : std::nullopt;
  };
  const int experts = problem.slots.experts;
  const Gradients gradients{grouped::check_floats(arguments, "dy", given.dy, x.sizes, false, x.dtype),
                            check("dx", given.dx, x.sizes),
                            check("d_weights", given.d_weights, routes.ids.sizes),
                            check("d_gate_up", given.d_gate_up, problem.gate_up.sizes()),
                            check("d_down", given.d_down, problem.down.sizes()),
                            check("d_gate_up_bias", given.d_gate_up_bias, {experts, problem.gate_up.outputs()}),
                            check("d_down_bias", given.d_down_bias, {experts, problem.hidden()})};
  return {arguments, launch, [=](Scratch& scratch) { run_backward(scratch, problem, gradients); }};
}

}  // namespace
}  // namespace detail::moe

void experts_backward(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                      const ExpertsGradients& gradients, const ExpertsOptions& options, const Launch& launch) {
  detail::moe::check_backward(x, routes, weights, gradients, options, launch).run();
}

std::size_t experts_backward_workspace_bytes(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                                             const ExpertsGradients& gradients, const ExpertsOptions& options) {
  return detail::moe::check_backward(x, routes, weights, gradients, options, {}).workspace_bytes();
}

}  // namespace tileweft
