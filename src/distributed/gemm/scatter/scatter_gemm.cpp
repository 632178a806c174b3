// The GEMMs whose outputs go to other ranks: reduce-scatter, all-reduce and all-scatter.

#include "distributed/gemm/scatter/call.hpp"

namespace tileweft {
namespace detail::distributed {
namespace {

constexpr Operation operation_of(const GemmReduceScatterOptions& /*options*/) { return Operation::gemm_reduce_scatter; }
constexpr Operation operation_of(const GemmAllReduceOptions& /*options*/) { return Operation::gemm_all_reduce; }
constexpr Operation operation_of(const GemmAllScatterOptions& /*options*/) { return Operation::gemm_all_scatter; }

template <class Options>
ScatterGemmProblem as_sum(const Arguments& arguments, const comm::WorldState& world, const dense::GemmProblem& problem,
                          const Options& options) {
  dense::require_exact_sums(arguments, problem.a, world.size);
  const DType partial = partial_type(problem.d().dtype, options.f32_partials, options.strategy);
  return {problem,
          {operation_of(options), options.strategy,
           padded_matrix(partial, problem.d().batches, problem.a.rows, problem.b.rows), problem.output}};
}

/// The problem is transposed if necessary, so that the product is split by rows.
ScatterGemmProblem check(Arguments& arguments, const comm::WorldState& world, const ConstTensor& a,
                         const ConstTensor& b, const Tensor& d, const GemmReduceScatterOptions& options) {
  const dense::GemmProblem problem = check_and_transpose(arguments, a, b, d, local_options(options), options.scatter);
  const bool is_transposed = options.scatter == Operand::b;
  if (const std::int64_t own = shard_range(problem.a.rows, world.rank, world.size).size(); problem.d().rows != own) {
    arguments.reject("d has {} {}, but rank {}'s shard of {}'s {} rows is {}", problem.d().rows,
                     is_transposed ? "columns" : "rows", world.rank, is_transposed ? "b" : "a", problem.a.rows, own);
  }
  ScatterGemmProblem checked = as_sum(arguments, world, problem, options);
  checked.scatter.is_transposed = is_transposed;
  return checked;
}

ScatterGemmProblem check(Arguments& arguments, const comm::WorldState& world, const ConstTensor& a,
                         const ConstTensor& b, const Tensor& d, const GemmAllReduceOptions& options) {
  const dense::GemmProblem problem = dense::check_operands(arguments, a, b, d, local_options(options));
  dense::require_rows_match(arguments, problem);
  dense::require_columns_match(arguments, problem);
  return as_sum(arguments, world, problem, options);
}

ScatterGemmProblem check(Arguments& arguments, const comm::WorldState& world, const ConstTensor& a,
                         const ConstTensor& b, const Tensor& d, const GemmAllScatterOptions& options) {
  const dense::GemmProblem problem = dense::check_operands(arguments, a, b, d, local_options(options), [&] {
    return d.slice(-1, shard_range(d.sizes[-1], world.rank, world.size));
  });
  dense::require_rows_match(arguments, problem);
  const Matrix whole = as_matrix(d);
  if (problem.b.rows != problem.d().columns) {
    arguments.reject("b has {} rows, but rank {}'s shard of d's {} columns is {}", problem.b.rows, world.rank,
                     whole.columns, problem.d().columns);
  }
  return {problem,
          {operation_of(options), options.strategy,
           padded_matrix(whole.dtype, whole.batches, whole.rows, whole.columns), problem.output, whole}};
}

template <class Options>
ScatterCall plan_call(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                      const Options& options, const Launch& launch) {
  comm::WorldState& state = comm::WorldState::of(world);
  const Queue queue = state.queue(operation_of(options), launch);
  Arguments arguments(name_of(operation_of(options)), state.device, "the world");
  ScatterGemmProblem problem = check(arguments, state, a, b, d, options);
  arguments.workspace(launch.workspace);
  problem.scatter.operand_type = a.dtype;
  return {state, queue, problem};
}

}  // namespace

Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const std::variant<GemmReduceScatterOptions, GemmAllReduceOptions, GemmAllScatterOptions>& options) {
  return needs_of([&](const Launch& launch) {
    return std::visit([&](const auto& given) { return plan_call(world, a, b, d, given, launch).needs(); }, options);
  });
}

}  // namespace detail::distributed

void gemm_reduce_scatter(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                         const GemmReduceScatterOptions& options, const Launch& launch) {
  detail::distributed::plan_call(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t gemm_reduce_scatter_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                                const Tensor& d, const GemmReduceScatterOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

void gemm_all_reduce(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                     const GemmAllReduceOptions& options, const Launch& launch) {
  detail::distributed::plan_call(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t gemm_all_reduce_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                            const Tensor& d, const GemmAllReduceOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

void gemm_all_scatter(World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                      const GemmAllScatterOptions& options, const Launch& launch) {
  detail::distributed::plan_call(world, a, b, d, options, launch).run(launch.workspace);
}

std::size_t gemm_all_scatter_workspace_bytes(const World& world, const ConstTensor& a, const ConstTensor& b,
                                             const Tensor& d, const GemmAllScatterOptions& options) {
  return detail::distributed::needs_for(world, a, b, d, options).workspace_bytes;
}

}  // namespace tileweft
