#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "comm/collectives/exchange.hpp"
#include "distributed/common/transfer_params.hpp"
#include "gemm/dense/problem.hpp"
#include "tileweft/decode.hpp"
#include "tileweft/parallel_gemm.hpp"

// Checks and planning that the operations across ranks have in common.

namespace tileweft::detail::distributed {

/// How a call combines its GEMM with its communication.
enum class Route : std::uint8_t {
  local,        ///< The world has one rank, so there is only a GEMM.
  unfused,      ///< A local GEMM and a collective.
  two_kernels,  ///< The best local GEMM, and a communication kernel before or after it.
  fused,        ///< Communication warps work while the GEMM computes.
};

/// The strategies that an operation accepts, `automatic` first.
std::span<const Strategy> strategies_of(Operation operation);

/// Whether a product has too few tiles for computing one to hide the transfer of another. The dense GEMM's other
/// tilings then gain more than overlap could.
bool is_small(const Matrix& product, const Queue& queue);

/// Throws unless the operation has that strategy, and the world can run it.
Route choose_route(const Arguments& arguments, const comm::WorldState& world, Operation operation, Strategy strategy,
                   bool is_small);

/// Checks the arguments, except for the size of `d` along the rows of operand `split`. Returns the problem, transposed
/// if necessary so that `split` is its `a`.
dense::GemmProblem check_and_transpose(Arguments& arguments, const ConstTensor& a, const ConstTensor& b,
                                       const Tensor& d, const GemmOptions& options, Operand split);

template <class Options>
GemmOptions local_options(const Options& options) {
  return {options.alpha, options.beta, options.c, options.bias, options.allow_tf32};
}

/// Fills in the call, trace and heaps of a transfer whose `chunks` are set. `waves` is the most tiles that a block
/// reports.
void open_transfer(TransferParams& transfer, const comm::WorldState& world, const comm::Exchange& exchange,
                   int waves = 0);

/// What the receive phase does with a chunk: copy it, sum it, or sum only the rows that this rank owns.
enum class Receiving : std::uint8_t { copies, sums, sums_shard };

/// Divides the `spare` warps of a GEMM's whole grid among the phases.
void assign_spare_warps(TransferParams& transfer, const comm::WorldState& world, int spare, Receiving receiving);

/// A swizzle width that divides the number of clusters: its square root, or that plus `leeway`, or else nothing.
/// Clusters share operands in L2 only while they keep in step, and a cluster that trails another catches up. With such
/// a width, each cluster has the same partners in every wave.
std::optional<int> even_swizzle_width(int clusters, int leeway);

/// The grid of a communication kernel that has the rank's SMs to itself.
Grid comm_grid(const TransferParams& transfer, const Queue& queue);

/// The workspace and the kernel that a call would use.
struct Needs {
  std::size_t workspace_bytes;
  std::string kernel;
};

/// The kernel is the one for no SM limit, but the workspace is enough under any limit. A limit matters only because a
/// product that `is_small` for the whole GPU may be large for a few SMs.
Needs needs_of(const std::function<Needs(const Launch&)>& needs_under);

Needs needs_for(const World& world, const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                const DecodeOptions& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const std::variant<AllGatherGemmOptions, AllGatherKGemmOptions>& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const std::variant<GemmReduceScatterOptions, GemmAllReduceOptions, GemmAllScatterOptions>& options);

}  // namespace tileweft::detail::distributed
