#include "comm/collectives/run_collective.hpp"
#include "distributed/norm/params.hpp"
#include "norm/rms_norm.hpp"

namespace tileweft {
namespace detail::distributed {
namespace {

/// It depends only on the shape, so all ranks choose alike.
bool fits_one_shot(const Matrix& x, int ranks) {
  const std::int64_t bytes = x.batches * x.rows * round_up(x.columns, 8) * size_of(x.dtype);
  return bytes > 0 && bytes <= comm::most_one_shot_bytes(ranks);
}

void launch_one_shot_norm(const NormProblem& problem, const comm::Exchange& exchange, const Queue& queue, int ranks) {
  const Matrix& x = problem.x;
  const auto blocks = static_cast<int>(std::min<std::int64_t>(x.batches * x.rows, queue.processors));
  queue.launch(comm::collective_kernel("one_shot_norm", x.dtype), {.blocks = blocks, .dependent = true},
               OneShotNormParams{problem, exchange.call(0), comm::inbox_slot_packets(ranks), has_whole_octets(problem),
                                 queue.allows_dependents});
}

void sum_and_then_norm(NormProblem problem, const comm::Exchange& exchange, const Queue& queue,
                       const comm::WorldState& world) {
  // The ranks' sum waits in an output that does not hold the residual.
  const Matrix total = problem.residual.data == problem.sum.data ? problem.y : problem.sum;
  run_collective({.operation = Operation::all_reduce, .from = problem.x, .to = total}, exchange, queue, world);
  problem.x = total;
  if (problem.residual.data == nullptr) problem.sum = {};
  run_rms_norm(queue, problem);
}

}  // namespace
}  // namespace detail::distributed

void all_reduce_rms_norm(World& world, const ConstTensor& term, const RmsNorm& norm, const Tensor& y, const Tensor& sum,
                         const AllReduceRmsNormOptions& options, const Launch& launch) {
  using namespace detail;
  using namespace detail::distributed;
  comm::WorldState& state = comm::WorldState::of(world);
  Arguments arguments("all_reduce_rms_norm", state.device, "the world");
  NormProblem problem = check_rms_norm(arguments, term, norm, y, {options.residual.value_or(sum), sum});
  if (!options.residual) problem.residual = {};

  const Matrix& x = problem.x;
  const Queue queue = state.queue(Operation::all_reduce, launch);
  const comm::Exchange exchange(state, Operation::all_reduce, queue,
                                {static_cast<int>(x.dtype), x.batches * x.rows, x.columns});
  if (runs_in_one_kernel(state) && fits_one_shot(x, state.size)) {
    launch_one_shot_norm(problem, exchange, queue, state.size);
  } else {
    sum_and_then_norm(problem, exchange, queue, state);
  }
  exchange.end();
}

}  // namespace tileweft
