#include "tileweft/parallel_moe.hpp"

#include "copy/copy.hpp"
#include "distributed/moe/traffic.hpp"
#include "gemm/grouped/steps.hpp"

namespace tileweft {
namespace detail::distributed {
namespace {

using grouped::Scratch;

/// A call whose arguments have been checked.
struct TrafficCall {
  comm::WorldState& world;
  TrafficShape shape;
  Traffic::Steps steps;

  void run(const Launch& launch) const { Traffic::run(world, shape, launch, steps); }
  [[nodiscard]] std::size_t workspace_bytes() const { return Traffic::workspace_bytes(world, shape, steps); }
};

/// `tokens` are this rank's.
TrafficShape check_shape(const Arguments& arguments, const comm::WorldState& world, Operation operation,
                         const Matrix& tokens, const Matrix& ids, const DispatchOptions& options) {
  if (options.experts < world.size || ceil_div(options.experts, world.size) > max_experts)
    arguments.reject("there are {} experts for {} ranks, but each rank must have from 1 to {}", options.experts,
                     world.size, max_experts);
  if (options.max_tokens < std::max<std::int64_t>(tokens.rows, 1))
    arguments.reject("max_tokens is {}, but must be at least 1, and at least this rank's {} tokens", options.max_tokens,
                     tokens.rows);
  if (ids.columns < 1 || std::int64_t{options.max_tokens} * world.size > max_extent / ids.columns)
    arguments.reject("ranks x max_tokens x top_k is {} x {} x {}, but must be from 1 to {}", world.size,
                     options.max_tokens, ids.columns, max_extent);
  if (tokens.columns % 8 != 0)
    arguments.reject(ErrorKind::unsupported, "a token has {} elements, but must have a multiple of 8", tokens.columns);
  const Range own = shard_range(options.experts, world.rank, world.size);
  return {operation,
          tokens.dtype,
          tokens.columns,
          options.max_tokens,
          {ids, {}, static_cast<int>(own.begin), static_cast<int>(own.size()), options.experts}};
}

Matrix check_dispatched(Arguments& arguments, const comm::WorldState& world, const TrafficShape& shape,
                        const ConstTensor& tensor, bool is_written) {
  const std::int64_t capacity = std::int64_t{world.size} * shape.max_tokens * shape.own.top_k();
  const Matrix rows =
      grouped::check_floats(arguments, "rows", tensor, {capacity, shape.hidden}, is_written, shape.dtype);
  if (!rows.is_whole_vectors())
    arguments.reject("each of rows must be contiguous, and start at a multiple of 16 bytes");
  return rows;
}

Matrix check_ends(Arguments& arguments, const Tensor& ends, int experts) {
  if (ends.sizes != Dims{experts} || ends.dtype != DType::i32)
    arguments.reject("ends is {} {}, but must be i32 [{}]", name_of(ends.dtype), shape_text(ends.sizes), experts);
  return arguments.any_matrix("ends", {ends.data, ends.dtype, ends.device, {experts, 1}, {ends.strides[0], 1}}, true);
}

TrafficCall check_dispatch(const World& world, const ConstTensor& x, const ConstTensor& ids, const Tensor& rows,
                           const Tensor& ends, const DispatchOptions& options, Workspace workspace) {
  comm::WorldState& state = comm::WorldState::of(world);
  Arguments arguments("dispatch", state.device, "the world");
  const Matrix tokens = grouped::check_rows(arguments, "x", x);
  const TrafficShape shape =
      check_shape(arguments, state, Operation::dispatch, tokens, moe::check_ids(arguments, ids, tokens.rows), options);
  const Matrix to = check_dispatched(arguments, state, shape, rows, true);
  const Matrix group_ends = check_ends(arguments, ends, shape.own.experts);
  arguments.workspace(workspace);
  return {state, shape, [=](Scratch& scratch, Traffic& traffic) {
            const Matrix arrived = traffic.offer(tokens);
            moe::Sorting sorting{};
            if (traffic.is_sparse()) {
              traffic.with_peers(Hopper::rows, [&](const moe::Sorting& sorted, const moe::Travel& travel) {
                sorting = sorted;
                move_rows(scratch, {travel.fetched, {arrived, sorted.token_of_row}, false}, to.rows);
              });
            } else {
              traffic.gather(arrived);
              sorting = sort_slots(scratch, traffic.slots(), Hopper::rows);
            }
            run_step(scratch,
                     moe::SpreadParams{traffic.slots(), sorting.row_of_slot, Output(arrived), to, sorting.rows()});
            traffic.spoil_if_failed(to);
            auto* const first_end = reinterpret_cast<std::byte*>(&sorting.list.rows->end);
            if (!scratch.is_rehearsal())
              copy_matrix(scratch.queue(), {first_end, DType::i32, 1, group_ends.rows, 1, 0, 2, 1}, group_ends);
          }};
}

TrafficCall check_combine(const World& world, const ConstTensor& rows, const ConstTensor& ids, const Tensor& y,
                          const DispatchOptions& options, Workspace workspace) {
  comm::WorldState& state = comm::WorldState::of(world);
  Arguments arguments("combine", state.device, "the world");
  Matrix tokens = grouped::check_rows(arguments, "rows", rows);
  const Matrix slots = arguments.integers("ids", ids, 2);
  tokens.rows = slots.rows;
  const TrafficShape shape = check_shape(arguments, state, Operation::combine, tokens, slots, options);
  const Matrix from = check_dispatched(arguments, state, shape, rows, false);
  const Output output = moe::check_result(arguments, y, {tokens.rows, tokens.columns}, std::nullopt);
  arguments.workspace(workspace);
  return {state, shape, [=](Scratch& scratch, Traffic& traffic) {
            if (traffic.is_sparse()) {
              traffic.with_peers(Hopper::rows, [&](const moe::Sorting& /*sorted*/, const moe::Travel& travel) {
                move_rows(scratch, {travel.sent, {from}, true}, from.rows);
              });
              return traffic.sum_returned(output);
            }
            traffic.gather();
            const moe::Sorting sorting = sort_slots(scratch, traffic.slots(), Hopper::rows);
            run_step(scratch, moe::CombineParams{traffic.slots(), sorting.row_of_slot, from, traffic.partial_sums()});
            traffic.reduce(output);
          }};
}

void run_parallel_experts(Scratch& scratch, Traffic& traffic, moe::ExpertsProblem problem, const Output& y) {
  problem.x = traffic.offer(problem.x);
  problem.slots = traffic.slots();
  if (!traffic.is_sparse()) {
    traffic.gather(problem.x);
    run_experts(scratch, problem, traffic.partial_sums());
    return traffic.reduce(y);
  }
  traffic.with_peers(tile_rows_for(scratch, problem), [&](const moe::Sorting& sorting, const moe::Travel& travel) {
    Matrix results = traffic.returned();
    results.rows = problem.slots.count();
    multiply_rows(scratch, problem, sorting, sends_from_registers(problem.down) ? results : scratch.place(results),
                  travel);
  });
  traffic.sum_returned(y);
}

TrafficCall check_parallel_experts(const World& world, const ConstTensor& x, const Routes& routes,
                                   const ExpertWeights& weights, const Tensor& y, int max_tokens,
                                   const ExpertsOptions& options, Workspace workspace) {
  comm::WorldState& state = comm::WorldState::of(world);
  Arguments arguments("parallel_experts", state.device, "the world");
  if (options.first_expert != 0 || options.factors) arguments.reject("first_expert and factors must not be set");
  const moe::ExpertsProblem problem = moe::check_experts(arguments, x, routes, weights, options);
  const int held = problem.slots.experts;
  TrafficShape shape = check_shape(arguments, state, Operation::parallel_experts, problem.x, problem.slots.ids,
                                   {options.all_experts.value_or(held * state.size), max_tokens});
  if (held != shape.own.experts)
    arguments.reject("the weights are those of {} experts, but rank {} of {} must hold {} of all {}", held, state.rank,
                     state.size, shape.own.experts, shape.own.all_experts);
  shape.own.weights = problem.slots.weights;
  grouped::require_few_tiles(arguments, held, std::int64_t{state.size} * max_tokens * shape.own.top_k(),
                             std::max(problem.gate_up.outputs(), shape.hidden));
  const Output output = moe::check_result(arguments, y, x.sizes, options.c);
  arguments.workspace(workspace);
  return {state, shape,
          [=](Scratch& scratch, Traffic& traffic) { run_parallel_experts(scratch, traffic, problem, output); }};
}

}  // namespace
}  // namespace detail::distributed

using namespace detail::distributed;

void dispatch(World& world, const ConstTensor& x, const ConstTensor& ids, const Tensor& rows, const Tensor& ends,
              const DispatchOptions& options, const Launch& launch) {
  check_dispatch(world, x, ids, rows, ends, options, launch.workspace).run(launch);
}

void combine(World& world, const ConstTensor& rows, const ConstTensor& ids, const Tensor& y,
             const DispatchOptions& options, const Launch& launch) {
  check_combine(world, rows, ids, y, options, launch.workspace).run(launch);
}

void parallel_experts(World& world, const ConstTensor& x, const Routes& routes, const ExpertWeights& weights,
                      const Tensor& y, int max_tokens, const ExpertsOptions& options, const Launch& launch) {
  check_parallel_experts(world, x, routes, weights, y, max_tokens, options, launch.workspace).run(launch);
}

std::size_t dispatch_workspace_bytes(const World& world, const ConstTensor& x, const ConstTensor& ids,
                                     const Tensor& rows, const Tensor& ends, const DispatchOptions& options) {
  return check_dispatch(world, x, ids, rows, ends, options, {}).workspace_bytes();
}

std::size_t combine_workspace_bytes(const World& world, const ConstTensor& rows, const ConstTensor& ids,
                                    const Tensor& y, const DispatchOptions& options) {
  return check_combine(world, rows, ids, y, options, {}).workspace_bytes();
}

std::size_t parallel_experts_workspace_bytes(const World& world, const ConstTensor& x, const Routes& routes,
                                             const ExpertWeights& weights, const Tensor& y, int max_tokens,
                                             const ExpertsOptions& options) {
  return check_parallel_experts(world, x, routes, weights, y, max_tokens, options, {}).workspace_bytes();
}

}  // namespace tileweft
