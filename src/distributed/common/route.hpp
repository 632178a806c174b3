#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "comm/collectives/exchange.hpp"
#include "distributed/common/transfer_params.hpp"
#include "gemm/dense/problem.hpp"
#include "tileweft/decode.hpp"
#include "tileweft/parallel_gemm.hpp"

// What the operations across ranks check and decide alike.

namespace tileweft::detail::distributed {

enum class Route : std::uint8_t {
  local,        ///< One rank has it all.
  unfused,      ///< A local GEMM and a collective.
  two_kernels,  ///< The best local GEMM, and a kernel of couriers.
  fused,        ///< The couriers work while the GEMM does.
};

/// Those that an operation has, `automatic` first.
std::span<const Strategy> strategies_of(Operation operation);

/// Whether a product has too few tiles for any of them to hide the journey of another. The dense GEMM's other tilings
/// then gain more than overlap could.
bool is_small(const Matrix& product, const Queue& queue);

/// Throws unless the operation has that strategy, and the world can run it.
Route choose_route(const Arguments& arguments, const comm::WorldState& world, Operation operation, Strategy strategy,
                   bool is_small);

/// Checks all but the size of `d` along the rows of `split`, and turns the problem so that `split` is its `a`.
dense::GemmProblem check_and_transpose(Arguments& arguments, const ConstTensor& a, const ConstTensor& b,
                                       const Tensor& d, const GemmOptions& options, Operand split);

template <class Options>
GemmOptions local_options(const Options& options) {
  return {options.alpha, options.beta, options.c, options.bias, options.allow_tf32};
}

/// Joins a relay whose parcels are known to its call, which has so many waves of tiles.
void open_transfer(TransferParams& transfer, const comm::WorldState& world, const comm::Exchange& exchange,
                   int waves = 0);

/// What becomes of a parcel where it arrives.
enum class Receiving : std::uint8_t { copies, sums, sums_shard };

/// Shares out the `spare` warps of a GEMM among the legs.
void assign_spare_warps(TransferParams& transfer, const comm::WorldState& world, int spare, Receiving receiving);

/// Clusters share operands in L2 only while they keep in step, and one that follows another catches up. If the width of
/// a panel divides their number, each has the same partners in every wave. Unset, if neither the side of their square
/// does, nor that plus `leeway`.
std::optional<int> even_swizzle_width(int clusters, int leeway);

/// For a kernel of couriers that has the rank's SMs to itself.
Grid comm_grid(const TransferParams& transfer, const Queue& queue);

/// What a call would use.
struct Needs {
  std::size_t workspace_bytes;
  std::string kernel;
};

/// With no limit of SMs, but with a workspace that serves any. The limit matters only in that a small product may be
/// large for a few SMs.
template <class Call, class... Given>
Needs needs_of(const Given&... given) {
  Launch launch;
  Needs needs = Call(given..., launch).needs();
  launch.sm_limit = 1;
  needs.workspace_bytes = std::max(needs.workspace_bytes, Call(given..., launch).needs().workspace_bytes);
  return needs;
}

Needs needs_for(const World& world, const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& o,
                const DecodeOptions& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const AllGatherGemmOptions& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const AllGatherKGemmOptions& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const GemmReduceScatterOptions& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const GemmAllReduceOptions& options);
Needs needs_for(const World& world, const ConstTensor& a, const ConstTensor& b, const Tensor& d,
                const GemmAllScatterOptions& options);

}  // namespace tileweft::detail::distributed
