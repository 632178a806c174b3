#pragma once

#include <cstddef>

#include "tileweft/moe.hpp"
#include "tileweft/world.hpp"

// Expert parallelism. Each rank has its own tokens, and the experts that `shard_range` gives it. A rank may have no
// tokens, and may receive none. H must be a multiple of 8.

namespace tileweft {

/// All ranks pass the same.
struct DispatchOptions {
  int experts = 0;     ///< Of all ranks together. Each rank needs at least one.
  int max_tokens = 0;  ///< The most that any rank has. Buffers are sized by it, for the worst routing.
};

/// Sends each token to the ranks that hold its experts.
///
/// `x` is [T, H] and `ids` is i32 [T, top_k], for this rank's tokens. `rows` has the type of `x`, and is contiguous
/// [ranks * max_tokens * top_k, H]. It gets a row for each slot that names one of this rank's experts, sorted by
/// expert, then by rank, token and slot. Its other rows become zeros. `ends`, i32, gets the end of each expert's rows,
/// as `grouped_gemm` takes them. A slot whose id names no expert is not sent.
TILEWEFT_API void dispatch(World& world, const ConstTensor& x, const ConstTensor& ids, const Tensor& rows,
                           const Tensor& ends, const DispatchOptions& options, const Launch& launch = {});

/// The way back, for the same `ids`: y[t] is the sum of the `rows` that stand where `dispatch` put token t. So each of
/// the two is the other's gradient. A token with an id that names no expert gets NaN.
TILEWEFT_API void combine(World& world, const ConstTensor& rows, const ConstTensor& ids, const Tensor& y,
                          const DispatchOptions& options, const Launch& launch = {});

/// `experts` for this rank's tokens, with the experts of all ranks. `weights` are this rank's. `options.all_experts`
/// is needed only if the ranks hold different numbers of experts, and `first_expert` and `factors` must not be set.
///
/// Where all ranks are GPUs that reach each other's memory, the first GEMM fetches the tokens and the second sends the
/// results back. Elsewhere the call is an all-gather, `experts` and a reduce-scatter.
TILEWEFT_API void parallel_experts(World& world, const ConstTensor& x, const Routes& routes,
                                   const ExpertWeights& weights, const Tensor& y, int max_tokens,
                                   const ExpertsOptions& options = {}, const Launch& launch = {});

/// The workspaces that those calls need, under any limit of SMs.
TILEWEFT_API std::size_t dispatch_workspace_bytes(const World& world, const ConstTensor& x, const ConstTensor& ids,
                                                  const Tensor& rows, const Tensor& ends,
                                                  const DispatchOptions& options);
TILEWEFT_API std::size_t combine_workspace_bytes(const World& world, const ConstTensor& rows, const ConstTensor& ids,
                                                 const Tensor& y, const DispatchOptions& options);
TILEWEFT_API std::size_t parallel_experts_workspace_bytes(const World& world, const ConstTensor& x,
                                                          const Routes& routes, const ExpertWeights& weights,
                                                          const Tensor& y, int max_tokens,
                                                          const ExpertsOptions& options = {});

}  // namespace tileweft
