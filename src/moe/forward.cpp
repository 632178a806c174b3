#include "moe/forward.hpp"

#include "gemm/grouped/steps.hpp"
#include "moe/gemv.hpp"

namespace tileweft {
namespace detail::moe {

int tile_rows_for(const Scratch& scratch, const ExpertsProblem& problem) {
  if (!scratch.is_on_gpu()) return 0;
  const auto rows_for = [&](const grouped::Weights& weights) {
    return choose_tile_rows(problem.load(), weights, scratch.queue().tier());
  };
  return std::max(rows_for(problem.gate_up), rows_for(problem.down));
}

GateRowsParams gating_of(Scratch& scratch, const ExpertsProblem& problem, const Sorting& sorting,
                         const Matrix& factors) {
  return {problem.slots,
          sorting.row_of_slot,
          problem.gate,
          factors,
          factors.has_aligned_rows() && problem.intermediate() % 8 == 0,
          scratch.matrix(factors.dtype, factors.rows, problem.intermediate())};
}

void multiply_rows(Scratch& scratch, const ExpertsProblem& problem, const Sorting& sorting, const Matrix& results,
                   const Travel& travel) {
  const DType type = problem.x.dtype;
  const std::int64_t count = problem.slots.count();
  const auto multiply = [&](const grouped::GroupedProblem& product) {
    return grouped::multiply(scratch, product, sorting.list, problem.load());
  };
  const grouped::RowSource tokens{problem.x, sorting.token_of_row, travel.arrived};
  Matrix gated;
  grouped::Handover handover;
  if (!problem.factors && can_gate(scratch.queue(), problem.gate_up, problem.gate.gating)) {
    gated = scratch.matrix(type, count, problem.intermediate());
    handover = multiply({tokens,
                         problem.gate_up,
                         problem.gate_up_bias,
                         problem.gate,
                         gated,
                         travel.fetched,
                         {},
                         0,
                         handover_to(problem.down)});
  } else {
    const GateRowsParams gating =
        gating_of(scratch, problem, sorting,
                  problem.factors ? *problem.factors : scratch.matrix(type, count, problem.gate_up.outputs()));
    multiply({tokens, problem.gate_up, problem.gate_up_bias, {}, gating.factors, travel.fetched});
    run_step(scratch, gating);
    gated = gating.gated;
  }
  multiply({{gated}, problem.down, problem.down_bias, {}, results, {}, travel.sent, 1, handover});
}

void run_experts(Scratch& scratch, const ExpertsProblem& problem, const Output& y) {
  if (problem.slots.tokens() == 0) return;
  if (suits_gemv(problem, scratch.queue())) return run_gemv(scratch, problem, y);
  const Sorting sorting = sort_slots(scratch, problem.slots, tile_rows_for(scratch, problem));
  const Matrix results = scratch.matrix(problem.x.dtype, problem.slots.count(), problem.hidden());
  multiply_rows(scratch, problem, sorting, results);
  run_step(scratch, CombineParams{problem.slots, sorting.row_of_slot, results, y, true});
}

namespace {

grouped::Call check_forward(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights, const Tensor& y,
                            const ExpertsOptions& options, const Launch& launch) {
  Arguments arguments("experts", x.device, "x");
  const ExpertsProblem problem = check_experts(arguments, x, routes, weights, options);
  const Output output = check_result(arguments, y, x.sizes, options.c);
  return {arguments, launch, [=](Scratch& scratch) { run_experts(scratch, problem, output); }};
}

}  // namespace
}  // namespace detail::moe

void experts(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights, const Tensor& y,
             const ExpertsOptions& options, const Launch& launch) {
  detail::moe::check_forward(x, routes, weights, y, options, launch).run();
}

std::size_t experts_workspace_bytes(const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                                    const Tensor& y, const ExpertsOptions& options) {
  return detail::moe::check_forward(x, routes, weights, y, options, {}).workspace_bytes();
}

}  // namespace tileweft
