#pragma once

#include "distributed/gemm/scatter/plan.hpp"
#include "gemm/dense/plan.hpp"

namespace tileweft::detail::distributed {

/// A GEMM whose output goes to other ranks, with its arguments checked.
struct ScatterGemmProblem {
  dense::GemmProblem gemm;
  ScatterProblem scatter;
};

/// Such a GEMM, planned.
///
/// Across domains, a large one is fused within each domain, in *steps* that are calls of their own:
///
///     reduce-scatter   a step for each domain's rows sums them here. NCCL takes those sums to their owners
///     all-reduce       the same, and then an all-gather
///     all-scatter      one step gives this domain its own columns. An all-gather brings the others
class ScatterCall {
 public:
  ScatterCall(comm::WorldState& world, const Queue& queue, const ScatterGemmProblem& problem);

  [[nodiscard]] Needs needs() const { return {workspace_.bytes(), plan_.kernel}; }
  void run(Workspace given) const;

 private:
  [[nodiscard]] bool joins() const { return problem_.scatter.operation == Operation::gemm_all_scatter; }
  [[nodiscard]] dense::GemmProblem into(const Output& term) const;
  /// The rows or columns that the ranks of a domain own, out of `size`.
  [[nodiscard]] Range range_of(int domain, std::int64_t size) const;
  /// The step that sums the rows of `domain` into `sum`.
  [[nodiscard]] ScatterGemmProblem summing_step(int domain, const Output& sum) const;
  [[nodiscard]] ScatterGemmProblem joining_step() const;

  void plan_steps();
  void run_steps(const comm::Exchange& exchange, std::byte* workspace) const;
  void launch(const comm::Exchange& exchange, std::byte* workspace) const;

  comm::WorldState& world_;
  Queue queue_;
  ScatterGemmProblem problem_;
  WorkspaceLayout workspace_;
  ScatterPlan scatter_;
  dense::GemmPlan plan_;
};

}  // namespace tileweft::detail::distributed
