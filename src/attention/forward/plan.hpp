#pragma once

#include <array>
#include <optional>
#include <string>

#include "attention/common/problem.hpp"
#include "attention/forward/params.hpp"
#include "runtime/memory.hpp"

namespace tileweft::detail::attention {

struct AttentionPlan {
  std::string kernel;
  AttentionForm form{};
  bool is_persistent = false;
  int blocks = 0;
  int tile_bound = 0;
  int sorted_tiles = 0;
  /// For q, k and v, if the copy engine cannot read one where it lies: the place of a padded copy in the workspace.
  std::array<std::optional<std::size_t>, 3> staged_at{};
};

/// Whether the copy engine can reach every row of `stack`.
bool is_loadable(const Stack& stack);

RowSource rows_of(const Stack& stack);
CachedKeys cached_keys(const AttentionProblem& problem);

/// The layout of an input's padded copy, at `address`.
Stack staged_layout(const Stack& input, std::byte* address);

/// A pure function, for a GPU of which the call may use `sms`. What the plan needs of workspace is added
/// to `workspace`.
AttentionPlan plan_attention(const AttentionProblem& problem, AttentionScheduler scheduler, int sms,
                             const GpuModel& gpu, WorkspaceLayout& workspace);

/// For a problem that is not empty, on a GPU.
void run_attention(const Queue& queue, const AttentionPlan& plan, const AttentionProblem& problem,
                   std::byte* workspace);

/// The kernel that `attention` would choose.
std::string attention_kernel_for(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                                 const AttentionOptions& options);

}  // namespace tileweft::detail::attention
