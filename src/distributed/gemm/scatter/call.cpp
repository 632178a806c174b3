#include "distributed/gemm/scatter/call.hpp"

#include "copy/copy.hpp"
#include "planning/mainloop_setup.hpp"

namespace tileweft::detail::distributed {

// NOLINTBEGIN(misc-no-recursion): a step has no steps of its own.
ScatterCall::ScatterCall(comm::WorldState& world, const Queue& queue, const ScatterGemmProblem& problem)
    : world_(world),
      queue_(queue),
      problem_(problem),
      scatter_(Arguments(name_of(problem.scatter.operation), world.device, "the world"), world, queue, problem.scatter,
               workspace_) {
  if (scatter_.goes_by_domain()) {
    plan_steps();
  } else if (scatter_.route() == Route::fused) {
    // A rank with no columns of its own still reports as many tiles as the others.
    const dense::GemmProblem& gemm = problem.gemm;
    const Schedule schedule = scatter_.schedule(gemm.b.empty() ? 0 : depth_of(gemm.a));
    plan_.mainloop = plan_mainloop(gemm.a, gemm.b, schedule, workspace_, schedule.tiling != wide_tiling);
    plan_.kernel = plan_.mainloop.kernel(ScatterParams::name, queue_.tier());
  } else {
    plan_ = dense::plan_gemm(into(scatter_.term_at()), queue_, workspace_);
  }
}

/// The steps take turns with the workspace. Their needs do not depend on where their sums go.
void ScatterCall::plan_steps() {
  for (int domain = joins() ? 0 : world_.domains() - 1; domain >= 0; --domain) {
    const ScatterCall step(world_, queue_, joins() ? joining_step() : summing_step(domain, {}));
    if (step.workspace_.bytes() > workspace_.bytes()) workspace_ = step.workspace_;
    plan_.kernel = step.plan_.kernel;
  }
}
// NOLINTEND(misc-no-recursion)

dense::GemmProblem ScatterCall::into(const Output& term) const {
  return {problem_.gemm.a, problem_.gemm.b, problem_.gemm.alpha, term};
}

Range ScatterCall::range_of(int domain, std::int64_t size) const {
  const comm::Split split(size, world_.size);
  return {split.begin(domain * world_.domain_size), split.begin((domain + 1) * world_.domain_size)};
}

ScatterGemmProblem ScatterCall::summing_step(int domain, const Output& sum) const {
  ScatterGemmProblem step = problem_;
  const Matrix& product = problem_.scatter.product;
  const Range rows = range_of(domain, product.rows);
  step.gemm.a = step.gemm.a.row_slice(rows);
  step.scatter = {.operation = Operation::gemm_reduce_scatter,
                  .strategy = problem_.scatter.strategy == Strategy::fused ? Strategy::fused : Strategy::automatic,
                  .product = padded_matrix(product.dtype, product.batches, rows.size(), product.columns),
                  .output = sum,
                  .operand_type = problem_.scatter.operand_type,
                  .is_within_domain = true};
  return step;
}

ScatterGemmProblem ScatterCall::joining_step() const {
  ScatterGemmProblem step = problem_;
  Matrix& joined = step.scatter.joined;
  joined = joined.column_slice(range_of(world_.own_domain(), joined.columns));
  step.scatter.product = padded_matrix(joined.dtype, joined.batches, joined.rows, joined.columns);
  step.scatter.is_within_domain = true;
  return step;
}

void ScatterCall::run(Workspace given) const {
  const std::unique_ptr exchange = scatter_.open();
  const Memory workspace = claim_workspace(name_of(problem_.scatter.operation), workspace_, given, queue_);
  scatter_.goes_by_domain() ? run_steps(*exchange, workspace.get()) : launch(*exchange, workspace.get());
  exchange->end();
}

void ScatterCall::run_steps(const comm::Exchange& exchange, std::byte* workspace) const {
  const ScatterProblem& whole = problem_.scatter;
  if (joins()) {
    ScatterCall(world_, queue_, joining_step()).launch(exchange, workspace);
    copy_matrix(queue_, whole.output.matrix, exchange.own_columns(whole.product));
    return exchange.all_gather_columns(whole.joined, true);
  }
  const auto sum_domain = [&](std::span<const Output> sums) {
    for (int domain = 0; domain < world_.domains(); ++domain)
      ScatterCall(world_, queue_, summing_step(domain, sums[domain])).launch(exchange, workspace);
  };
  if (whole.operation == Operation::gemm_reduce_scatter)
    return exchange.sum_domains(whole.product, sum_domain, whole.output);
  exchange.sum_domains(whole.product, sum_domain,
                       whole.output.row_slice(shard_range(whole.product.rows, world_.rank, world_.size)));
  exchange.share_sums(whole.output.matrix);
}

void ScatterCall::launch(const comm::Exchange& exchange, std::byte* workspace) const {
  const dense::GemmProblem& gemm = problem_.gemm;
  const auto alone = [&](const Output& term, std::byte* start) { dense::run_gemm(queue_, plan_, into(term), start); };
  const auto fused = [&](ScatterParams& params, const Grid& grid, std::byte* start) {
    params.mainloop = set_up_mainloop(queue_, plan_.mainloop, gemm.a, gemm.b, params.term.matrix.dtype, start);
    params.mainloop.schedule.order = params.protocol.tile_order_of(params.protocol.transfer.call.world.rank);
    params.alpha = gemm.alpha;
    queue_.launch(plan_.kernel, grid, params);
  };
  scatter_.run(exchange, workspace, {alone, fused});
}

}  // namespace tileweft::detail::distributed
