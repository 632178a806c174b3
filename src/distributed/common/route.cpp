#include "distributed/common/route.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::distributed {

std::span<const Strategy> strategies_of(Operation operation) {
  using enum Strategy;
  static constexpr std::array plain{automatic, fused, unfused};
  static constexpr std::array all_scatter{automatic, fused, specialized, producer_consumer, bulk_synchronous, unfused};
  static constexpr std::array all_reduce{automatic, atomic, one_shot, two_shot, unfused};
  static constexpr std::array four_bit{automatic, one_shot, two_shot, unfused};
  static constexpr std::array along_k{automatic, pull, push, unfused};
  switch (operation) {
    case Operation::gemm_all_scatter:
      return all_scatter;
    case Operation::gemm_all_reduce:
      return all_reduce;
    case Operation::w4a16_gemm_all_reduce:
      return four_bit;
    case Operation::all_gather_k_gemm:
      return along_k;
    default:
      return plain;
  }
}

bool is_small(const Matrix& product, const Queue& queue) {
  return std::min(product.rows, product.columns) <= Hopper::rows ||
         cluster_tile_count(product.batches, product.rows, product.columns) <= wide_clusters(queue.processors);
}

Route choose_route(const Arguments& arguments, const comm::WorldState& world, Operation operation, Strategy strategy,
                   bool is_small) {
  using enum Strategy;
  if (const std::span known = strategies_of(operation); std::ranges::count(known, strategy) == 0) {
    std::vector<std::string_view> names;
    for (const Strategy each : known) names.push_back(name_of(each));
    arguments.reject("the strategy is {}, but must be one of {}", name_of(strategy), fmt::join(names, ", "));
  }
  if (strategy == atomic && !world.has_atomics) {
    const char* const link = world.link == Link::host ? "host memory" : "the link between these GPUs";
    arguments.reject(ErrorKind::unsupported, "the strategy is atomic, but {} has no atomics",
                     world.nccl ? "NCCL" : link);
  }
  if (strategy == automatic && world.size == 1) return Route::local;
  if (strategy == unfused || !world.can_fuse()) return Route::unfused;
  // These strategies say only how the data travels, and leave the number of kernels open.
  const bool is_free = strategy == automatic || strategy == one_shot || strategy == two_shot || strategy == pull;
  return strategy == bulk_synchronous || (is_free && is_small) ? Route::two_kernels : Route::fused;
}

void open_transfer(TransferParams& transfer, const comm::WorldState& world, const comm::Exchange& exchange, int waves) {
  transfer.call = exchange.call(std::max({ceil_div(std::ranges::max(transfer.chunks), max_workers), waves, 1}));
  transfer.trace = world.trace;
  for (int rank = 0; rank < std::min(world.domain_size, TransferParams::copied_heaps); ++rank)
    transfer.heaps.at(rank) = world.segment(rank).heap;
}

void assign_spare_warps(TransferParams& transfer, const comm::WorldState& world, int spare, Receiving receiving) {
  // A warp sends 2 GB/s, so one warp for every five SMs just saturates the host link. A reduce-scatter gets more
  // senders, because much of what they claim may be this rank's own rows. The remaining warps sum.
  const bool is_far = world.link == Link::host;
  const int few = std::max(world.processors / 5, 1);
  const auto share = [&](Phase phase, int far, int near) {
    return transfer.chunks.at(static_cast<int>(phase)) == 0 ? 0 : std::max(is_far ? std::min(far, spare / 3) : near, 1);
  };
  const int senders = share(Phase::send, receiving == Receiving::sums_shard ? 7 * few / 3 : few,
                            transfer.chunks[1] > 0 ? spare / 2 : spare);
  const int collectors = share(Phase::collect, 2 * few, spare / 2);
  const int rest = spare - senders - collectors;
  transfer.spare_warps = {senders, receiving == Receiving::copies ? share(Phase::receive, 2 * few, rest) : rest,
                          collectors};
  // Consumer warps that waited for chunks would crowd the host link with their polls.
  if (!is_far) transfer.assisted_phase = transfer.first_phase();
  if (is_far) transfer.calm_nanoseconds = 6000;
}

std::optional<int> even_swizzle_width(int clusters, int leeway) {
  const auto side = static_cast<int>(std::lround(std::sqrt(clusters)));
  for (const int width : {side, side + leeway}) {
    if (width > 0 && clusters % width == 0) return width;
  }
  return std::nullopt;
}

Grid comm_grid(const TransferParams& transfer, const Queue& queue) {
  // A few chunks are spread over many blocks, since an SM can have only so many loads in flight.
  const int wanted = ceil_div(std::ranges::max(transfer.chunks), 4 * CommKernel::cluster_blocks);
  return {.blocks = std::clamp(wanted, 1, wide_clusters(queue.processors)) * CommKernel::cluster_blocks,
          .cluster_blocks = CommKernel::cluster_blocks,
          .dependent = true};
}

Needs needs_of(const std::function<Needs(const Launch&)>& needs_under) {
  Launch launch;
  Needs needs = needs_under(launch);
  launch.sm_limit = 1;
  needs.workspace_bytes = std::max(needs.workspace_bytes, needs_under(launch).workspace_bytes);
  return needs;
}

dense::GemmProblem check_and_transpose(Arguments& arguments, const ConstTensor& a, const ConstTensor& b,
                                       const Tensor& d, const GemmOptions& options, Operand split) {
  if (split > Operand::b) arguments.reject("the operand to split is {}, but must be a or b", static_cast<int>(split));
  const dense::GemmProblem problem = dense::check_operands(arguments, a, b, d, options);
  if (split == Operand::a) {
    dense::require_columns_match(arguments, problem);
    return problem;
  }
  dense::require_rows_match(arguments, problem);
  return problem.transposed();
}

}  // namespace tileweft::detail::distributed
