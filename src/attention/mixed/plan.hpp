#pragma once

#include "attention/decode/plan.hpp"
#include "attention/forward/plan.hpp"

namespace tileweft::detail::attention {

/// Which kernels a call launches. With both, the decode kernel divides the sequences on the device. Either kernel alone
/// is right for any lengths, so the choice affects only speed and the results' last bits.
struct KernelChoice {
  bool decodes = false;
  bool forwards = true;
  Division division = {};
};

/// A pure function, for a problem that is not empty. It assumes all of the GPU's SMs, so that a limit on SMs never
/// increases the workspace.
KernelChoice choose_kernels(const AttentionProblem& problem, const GpuModel& gpu);

/// How `attention` or `decode` runs on one device, for any mix of long and short queries.
class MixedPlan {
 public:
  /// Reserves the plan's workspace in `workspace`.
  MixedPlan(const AttentionProblem& problem, const Queue& queue, WorkspaceLayout& workspace);

  /// The main kernels' names, joined by "+".
  [[nodiscard]] std::string kernel() const;
  /// `problem` may differ from the planned problem in its outputs.
  void run(const AttentionProblem& problem, std::byte* workspace) const;

 private:
  Queue queue_;
  std::optional<DecodePlan> decode_;
  std::optional<AttentionPlan> forward_;
  Division division_;
  std::size_t verdict_at_ = 0;
};

}  // namespace tileweft::detail::attention
